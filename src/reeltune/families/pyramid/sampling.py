"""Generating latents frame by frame, each from coarse to fine."""

import itertools

import torch
from torch import Tensor

from reeltune.families.autoregressive import guide, guided_texts
from reeltune.families.base import Request
from reeltune.families.pyramid.flow import STAGES, history, jump, pyramid, sampling_ratios
from reeltune.families.pyramid.objective import PyramidObjective
from reeltune.families.pyramid.tokens import predict
from reeltune.families.tensors import normal


def sample(
    objective: PyramidObjective, request: Request, size: tuple[int, int, int, int], device: torch.device
) -> Tensor:
    """Normalised latents [1, C, f, h, w], for `size` (C, f, h, w)."""
    generators = [torch.Generator().manual_seed(request.seed)]
    text = guided_texts(request, device)
    branches = len(text["mask"])
    video = torch.zeros(1, *size, device=device)
    for position in range(size[1]):
        steps, guidance = effort(request, position)
        levels = pyramid(video)
        noises = [normal(level[0, :, :1].shape, generators, device) for level in levels]
        frame = noises[0]
        for number, stage in enumerate(STAGES):
            if number:
                frame = jump(number, frame, noises[number])
            past = history(levels, number, position, objective.options.max_history)
            for ratio, next_ratio in itertools.pairwise(sampling_ratios(steps)):
                frames = [one.expand(branches, -1, -1, -1, -1) for one in (*past, frame)]
                velocity = predict(
                    objective.transformer, frames, text, stage.timestep(ratio).expand(branches)
                )
                frame = frame + (next_ratio - ratio) * guide(velocity, guidance)
        video[:, :, position : position + 1] = frame
    return video


def effort(request: Request, position: int) -> tuple[int, float]:
    """Steps per stage and guidance. The authors give the first frame 20 and 7 where others get 10 and 5."""
    if position == 0:
        return 2 * request.steps, 1 + 1.5 * (request.guidance - 1)
    return request.steps, request.guidance
