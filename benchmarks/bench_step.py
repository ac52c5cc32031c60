"""The training loop, reading its cache and logging to MLflow, against a bare loop on tensors in memory."""

import statistics
import time
from pathlib import Path

import numpy as np
import torch
from diffusers import LTXVideoTransformer3DModel
from peft import LoraConfig

from benchmarks.harness import Figure, Timing, timed
from reeltune.data.mp4 import write_mp4
from reeltune.families.base import Objective
from reeltune.tracking.live import LiveRun
from reeltune.training.loop import take_steps
from reeltune.training.model_record import ModelRecord
from reeltune.training.parallel import Parallel
from reeltune.training.session import Session
from reeltune.workspace.layout import Workspace
from tests.support.checkpoints import save_tiny_ltx
from tests.support.workspaces import bare_workspace, run_here

BUCKET, LATENT = (25, 256, 256), (4, 8, 8)
SIZE = {"num_attention_heads": 8, "attention_head_dim": 64, "cross_attention_dim": 512, "num_layers": 4}
STEPS, RANK, REPEATS = 30, 16, 3
SETTINGS = {
    "data.buckets": [list(BUCKET)],
    "data.val_fraction": 0,
    "train.steps": STEPS,
    "train.batch_size": 1,
    "train.lr": 1e-4,
    "train.lora_rank": RANK,
    "train.log_every": 10,
}


def encoded_workspace(scratch: Path) -> Workspace:
    model = save_tiny_ltx(scratch / "model")
    LTXVideoTransformer3DModel(**SIZE, caption_channels=32).save_pretrained(model / "transformer")
    for number in range(4):
        frames = np.random.default_rng(number).integers(256, size=(*BUCKET, 3), dtype=np.uint8)
        write_mp4(clip := scratch / f"clips/{number}.mp4", frames, 8)
        clip.with_suffix(".txt").write_text("a red ball moves left")
    root = bare_workspace(scratch / "workspace", scratch / "clips", model, SETTINGS)
    run_here(root, until="embeddings")
    return Workspace(root)


def ours(ws: Workspace, seed: int) -> Timing:
    """From the first step to the last point in MLflow, the closing checkpoint included."""
    ws.save_settings(ws.with_overrides({"seed": seed}))
    record = ModelRecord.of(ws)
    with LiveRun(ws, record) as tracked:
        session = Session(ws, record, Parallel(ws.settings.train), tracked)
        while not tracked.id or timed(lambda: time.sleep(1)).cpu > 0.01:
            time.sleep(0.1)  # MLflow opens a run once, while a real model is still loading
        return timed(lambda: (take_steps(session), tracked.close()))


def bare(scratch: Path) -> Timing:
    transformer = LTXVideoTransformer3DModel.from_pretrained(scratch / "model/transformer")
    transformer.requires_grad_(False).train()
    transformer.add_adapter(LoraConfig(r=RANK, lora_alpha=12, target_modules=Objective.lora_targets))
    weights = [weight for weight in transformer.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(weights, 1e-4, fused=True)
    clean, text, mask = torch.randn(1, int(np.prod(LATENT)), 128), torch.randn(1, 6, 32), torch.ones(1, 6)

    def loop() -> None:
        for _ in range(STEPS):
            noise, sigma = torch.randn_like(clean), torch.rand(1)
            noisy = (1 - sigma) * clean + sigma * noise
            velocity = transformer(noisy, text, 1000 * sigma, mask, *LATENT, (1, 32, 32)).sample
            torch.nn.functional.mse_loss(velocity, noise - clean).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1)
            optimiser.step()
            optimiser.zero_grad()

    return timed(loop)


def measure(scratch: Path) -> list[Figure]:
    ws = encoded_workspace(scratch)
    _, *rounds = [{"ours": ours(ws, seed), "bare": bare(scratch)} for seed in range(1 + REPEATS)]
    figures = []
    for clock, unit in (("wall", "time"), ("cpu", "CPU time")):
        seconds = {
            name: statistics.median(getattr(timings[name], clock) for timings in rounds) / STEPS
            for name in ("ours", "bare")
        }
        ratio = seconds["ours"] / seconds["bare"]
        figures.append(
            Figure("A training step", ratio, f"× a bare loop's {unit}", at_most=1.05, details=seconds)
        )
    return figures
