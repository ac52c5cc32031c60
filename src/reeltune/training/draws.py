"""Training's random choices. Each follows from the seed, the step and a sample's place in its batch."""

import random
from dataclasses import dataclass

import torch
from torch import Tensor

from reeltune.config.section import Shape
from reeltune.config.train import TrainSettings
from reeltune.data.records import Example
from reeltune.digests import derive_seed
from reeltune.families.base import Objective
from reeltune.families.tensors import logit_normal, shifted

EDGE = 1e-6  # keeps levels strictly inside (0, 1) in float32


@dataclass(frozen=True)
class Draw:
    example: Example
    caption: str
    quantile: float
    seed: int

    @property
    def generator(self) -> torch.Generator:
        """A new one each time, so that running the sample again repeats its noise."""
        return torch.Generator().manual_seed(self.seed)


def draw(example: Example, seed: int, step: int, place: int, caption_dropout: float) -> Draw:
    choices = random.Random(derive_seed("sample", seed, step, place))
    caption = choices.choice(example.captions)
    is_dropped = choices.random() < caption_dropout
    noise_seed = choices.getrandbits(63)
    return Draw(example, "" if is_dropped else caption, choices.random(), noise_seed)


def noise_levels(quantiles: Tensor, shape: Shape, objective: Objective, settings: TrainSettings) -> Tensor:
    levels = quantiles.clamp(EDGE, 1 - EDGE)
    if settings.noise_levels == "authors":
        levels = objective.authors_levels(levels, shape)
    elif settings.noise_levels == "logit_normal":
        levels = logit_normal(levels)
    return shifted(levels, settings.noise_shift).clamp(EDGE, 1 - EDGE)
