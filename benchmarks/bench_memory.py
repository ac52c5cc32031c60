"""Peak memory of a LoRA step of LTX 2B at its released size, with and without fp8 storage.

It needs 8 GiB of memory. Each variant runs in a process of its own.
"""

import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import psutil
import torch

from benchmarks.harness import Figure
from benchmarks.training import LTX_2B, start
from reeltune.training.memory import GIB, peak_bytes

BUCKET = (9, 256, 256)


def step_memory(scratch: Path, fp8: bool) -> dict[str, float | str]:
    """GiB. Resident memory is sampled during the step, because the peak so far is that of loading."""
    process, done = psutil.Process(), threading.Event()
    libraries = process.memory_info().rss
    trainer, _, steps = start(
        LTX_2B, BUCKET, scratch, precision="bf16", gradient_checkpointing="full", fp8=fp8, steps=1
    )
    resident = []

    def sample() -> None:
        while not done.wait(0.005):
            resident.append(process.memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    assert 0 < trainer.step(next(steps)).grad_norm.item() < float("inf")
    done.set()
    weights = list(trainer.objective.parameters())
    return {
        "billions_of_weights": sum(weight.numel() for weight in weights) / 1e9,
        "libraries": libraries / GIB,
        "weights": sum(weight.nbytes for weight in weights) / GIB,
        "step": (torch.cuda.max_memory_allocated() if torch.cuda.is_available() else max(resident)) / GIB,
        "with_loading": peak_bytes(torch.device("cpu")) / GIB,
    }


def measure(scratch: Path) -> list[Figure]:
    sizes = {}
    for name, fp8 in (("bf16", False), ("fp8", True)):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            sizes[name] = process.submit(step_memory, scratch, fp8).result()
    peaks = [
        Figure(f"Peak memory of an LTX 2B LoRA step, {name}", size["step"], "GiB", details=size)
        for name, size in sizes.items()
    ]
    share = sizes["fp8"]["weights"] / sizes["bf16"]["weights"]
    return [*peaks, Figure("Weights with fp8 storage", share, "× their size in bf16", at_most=0.55)]
