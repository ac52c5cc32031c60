"""LoRA steps of released-size architectures in bf16. Without a GPU it only checks itself, at a small size."""

import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import Figure
from benchmarks.training import LTX_2B, WAN_1_3B, Architecture, start
from reeltune.config.section import Shape
from reeltune.training.memory import GIB, peak_bytes
from reeltune.training.trial import clear_device

WARM_UP, TIMED = 3, 10
AIM = 1.2  # times as fast as the figures that SimpleTuner publishes for an H100

# The model, the bucket, the settings and SimpleTuner's seconds a step.
CASES = [
    (LTX_2B, (49, 512, 768), {"gradient_checkpointing": "off"}, 0.274),
    (LTX_2B, (49, 512, 768), {"gradient_checkpointing": "selective"}, 0.462),
    (WAN_1_3B, (81, 480, 832), {"gradient_checkpointing": "selective"}, 2.10),
    (WAN_1_3B, (81, 480, 832), {"gradient_checkpointing": "full", "offload": 1}, 2.10),
]
SMALL = {
    LTX_2B.preset: {"caption_channels": 32, "cross_attention_dim": 128},
    WAN_1_3B.preset: {"text_dim": 32, "ffn_dim": 64},
}


def seconds_a_step(model: Architecture, bucket: Shape, scratch: Path, **settings: Any) -> float:
    trainer, _, steps = start(model, bucket, scratch, precision="bf16", steps=WARM_UP + TIMED, **settings)
    for step in steps:
        grad_norm = trainer.step(step).grad_norm
        if step.number == WARM_UP:
            grad_norm.item()  # waits for the device
            started = time.perf_counter()
    assert 0 < grad_norm.item() < float("inf")
    return (time.perf_counter() - started) / TIMED


def measure(scratch: Path) -> list[Figure]:
    if not torch.cuda.is_available():
        for model, _, settings, _ in CASES:
            small = model.resized(32, num_attention_heads=2, num_layers=2, **SMALL[model.preset])
            seconds_a_step(small, (9, 64, 64), scratch, **settings)
        return [Figure("No GPU: cases that ran at a small size instead", len(CASES), "cases")]

    figures, card = [], torch.cuda.get_device_name()
    for model, bucket, settings, published in CASES:
        for compiled in (False, True):
            device = clear_device()
            seconds = seconds_a_step(model, bucket, scratch, compile=compiled, **settings)
            name = f"{model.preset} at {'×'.join(map(str, bucket))}, {settings | {'compile': compiled}}"
            details = {"gpu": card, "peak_gib": peak_bytes(device) / GIB, "simpletuner_on_h100": published}
            aim = published / AIM if "H100" in card else None
            figures.append(Figure(name, seconds, "s a step", at_most=aim, details=details))
    return figures
