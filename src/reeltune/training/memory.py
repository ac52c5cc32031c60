"""How much memory there is, and what to say when it runs out."""

import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from reeltune.config.train import TrainSettings
from reeltune.errors import UserError

GIB = 2**30


def free_bytes(device: torch.device, processes: int) -> float:
    """What one of this machine's `processes` can still allocate."""
    if device.type != "cuda":
        return float(psutil.virtual_memory().available / processes)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def total_bytes(device: torch.device, processes: int) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    return int(psutil.virtual_memory().total // processes)


def peak_bytes(device: torch.device) -> int:
    """The most that this process has held on the device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def remedies(recipe: TrainSettings) -> str:
    """The settings that would save memory and are not in use yet, a line each."""
    is_lora, is_whole = recipe.mode == "lora", recipe.parallelism == "ddp"
    ranks = recipe.processes * recipe.nodes
    continuing = {
        "train.gradient_checkpointing=full": recipe.gradient_checkpointing != "full",
        "train.micro_batch_size=1": recipe.batch_size > ranks and recipe.micro_batch_size != 1,
        "train.offload=1": is_lora and is_whole and recipe.offload < 1,
        "train.parallelism=fsdp": is_whole and ranks > 1,
        "train.sample_videos=false": recipe.sample_videos,
    }
    restarting = {
        "train.fp8=true": is_lora and not recipe.fp8,
        "train.optimiser=adamw_8bit": not is_lora and is_whole and recipe.optimiser == "adamw",
        "train.mode=lora": not is_lora,
        "smaller data.buckets": True,
    }
    kinds = {"These keep the run's progress": continuing, "These start a new run": restarting}
    useful = {title: [change for change, helps in kind.items() if helps] for title, kind in kinds.items()}
    return "\n".join(f"  {title}: {', '.join(changes)}." for title, changes in useful.items() if changes)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


@contextmanager
def explaining_out_of_memory(recipe: TrainSettings) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise UserError(f"Training ran out of memory. Settings that help:\n{remedies(recipe)}") from error
        raise
