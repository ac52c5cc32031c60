"""The optimiser and its learning-rate schedule."""

import math

import torch
from torch import nn

from reeltune.config.train import TrainSettings


def make_optimiser(model: nn.Module, settings: TrainSettings) -> torch.optim.Optimizer:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trainable if p.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in trainable if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW([g for g in groups if g["params"]], settings.lr, settings.betas, fused=True)


def learning_rate(step: int, settings: TrainSettings) -> float:
    """The rate of step number `step`, counted from 1. It has no state, so resuming cannot upset it."""
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    done = (step - settings.warmup_steps - 1) / (settings.steps - settings.warmup_steps)
    share = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.lr * share[settings.schedule]
