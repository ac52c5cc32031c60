"""Generating latents frame by frame, and each frame a few tokens at a time."""

import itertools
import math
from functools import partial

import torch
from torch import Tensor

from reeltune.families.autoregressive import from_patches, guide, guided_texts
from reeltune.families.base import Request
from reeltune.families.nova.objective import NOVAObjective
from reeltune.families.nova.transformer import SPATIAL_PATCH, Memory
from reeltune.families.tensors import normal


def tokens_per_round(tokens: int, rounds: int) -> list[int]:
    """Few at first, while little of the frame is known."""
    hidden = [round(tokens * math.cos(math.pi * done / (2 * rounds))) for done in range(rounds + 1)]
    return [before - after for before, after in itertools.pairwise(hidden)]


def sample(
    objective: NOVAObjective, request: Request, size: tuple[int, int, int, int], device: torch.device
) -> Tensor:
    """Scaled latents [1, C, f, h, w], for `size` (C, f, h, w)."""
    transformer, options = objective.transformer, objective.options
    channels, length, height, width = size
    tokens = height * width // SPATIAL_PATCH**2
    generator = torch.Generator().manual_seed(request.seed)
    order = torch.randperm(tokens, generator=generator)
    rounds = order.split([count for count in tokens_per_round(tokens, options.rounds) if count])
    prefix = transformer.prefix(guided_texts(request, device), options.motion, request.fps)
    branches = len(prefix)

    def predict(conditions: Tensor, noisy: Tensor, timestep: Tensor) -> Tensor:
        return guide(transformer.image_decoder(noisy, timestep, conditions), request.guidance)

    video, memory = torch.zeros(1, *size, device=device), Memory()
    for position in range(length):
        context = transformer.next_context(prefix, video, position, memory)
        patches = torch.zeros(1, tokens, channels * SPATIAL_PATCH**2, device=device)
        visible = torch.zeros(branches, tokens, dtype=torch.bool)
        for places in rounds:
            frames = video[:, :, position].expand(branches, -1, -1, -1)
            head = partial(predict, transformer.conditions(context, frames, visible)[:, places])
            noise = normal((len(places), patches.shape[2]), [generator], device)
            patches[:, places] = objective.diffusion.denoise(head, noise, request.steps, generator)
            visible[:, places] = True
            video[:, :, position : position + 1] = from_patches(patches[:, None], height, width)
    return video
