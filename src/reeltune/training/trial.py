"""Timing and weighing the pipeline's heavy work on one sample."""

import gc
import itertools
import math
import time
from contextlib import closing
from typing import Any, TypedDict

import torch

from reeltune.data.frames import read_sample
from reeltune.data.records import Example, Sample
from reeltune.errors import UserError
from reeltune.families.base import default_device, load_family
from reeltune.store.entries import read_entry
from reeltune.training.backends import kernels
from reeltune.training.loader import Loader
from reeltune.training.memory import explaining_out_of_memory, is_out_of_memory, peak_bytes, total_bytes
from reeltune.training.parallel import Parallel
from reeltune.training.set_up import set_up
from reeltune.workspace.layout import Workspace


class StepTrial(TypedDict):
    seconds: float
    is_finite: bool
    peak_bytes: int
    total_bytes: int  # that the process could have had
    trained_bytes: int


class VaeTrial(TypedDict):
    encode_seconds: float
    peak_bytes: int


def try_step(ws: Workspace, row: dict[str, Any], text_key: str) -> StepTrial:
    """On every rank: a whole batch of one sample. The first step warms up, and the second is timed."""
    recipe = ws.settings.train
    example = Example.model_validate(row | {"repeats": recipe.batch_size})
    folders = ws.latent_shelf.path(example.key).parent, ws.text_shelf.path(text_key).parent
    loader = Loader(*folders, lambda _: text_key, ws.settings.data.fps)
    with kernels(recipe), explaining_out_of_memory(recipe):
        parallel = Parallel(recipe)
        family = load_family(ws.model_files(), ws.settings.latents, clear_device())
        trainer, feed = set_up(ws, family, parallel, [example], loader)
        with closing(feed.steps(0)) as steps:
            for step in itertools.islice(steps, 2):
                started = time.perf_counter()
                is_finite = math.isfinite(trainer.step(step).losses.sum().item())
                seconds = time.perf_counter() - started
    return StepTrial(
        seconds=seconds,
        is_finite=is_finite,
        peak_bytes=peak_bytes(parallel.device),
        total_bytes=total_bytes(parallel.device, recipe.processes),
        trained_bytes=sum(weight.nbytes for weight in trainer.weights.values()),
    )


def try_vae(ws: Workspace, key: str, sample: Sample) -> VaeTrial:
    """Decode the sample's entry, and time encoding it once the VAE is loaded."""
    family = load_family(ws.model_files(), ws.settings.latents, clear_device())
    try:
        family.decode_video(read_entry(ws.latent_shelf.path(key)))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            "Decoding ran out of memory. Set latents.tiling=on, or smaller data.buckets."
        ) from error
    started = time.perf_counter()
    if sample.video:
        family.encode_video(read_sample(ws.dataset, sample))["moments"].cpu()
    return VaeTrial(encode_seconds=time.perf_counter() - started, peak_bytes=peak_bytes(family.device))


def clear_device() -> torch.device:
    """Give back what the work before has left, and start the count of peak memory afresh."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return default_device()
