"""Wan's flow-matching loss, for one transformer or for two experts."""

import math
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

from reeltune.config.section import Shape
from reeltune.families.base import Batch, Generators, Losses, Objective, Tensors
from reeltune.families.tensors import (
    LatentStatistics,
    flow_noised,
    logit_normal,
    mean_squared_error,
    pad_tokens,
    posterior,
)
from reeltune.families.wan import has_condition_channels

# Not a mere limit: the transformer attends to the zero padding, and finds image tokens by this length.
TEXT_LENGTH = 512


class WanObjective(Objective):
    def __init__(self, transformer: Any, statistics: LatentStatistics) -> None:
        super().__init__()
        self.transformer = transformer
        self.statistics = statistics

    def authors_levels(self, quantiles: Tensor, shape: Shape) -> Tensor:
        return logit_normal(quantiles)

    def forward(self, batch: Batch, levels: Tensor, generators: Generators) -> Losses:
        config = self.transformer.config
        latents = posterior(batch.video["moments"], generators if self.training else None)
        clean = self.statistics.normalise(latents)
        noisy, noise = flow_noised(clean, levels, generators)
        timestep = 1000 * levels.to(clean.device, non_blocking=True)
        given = 0  # leading latent frames that are shown clean and not scored

        if "image" in batch.video:
            image = self.statistics.normalise(posterior(batch.video["image"]))
            if has_condition_channels(config):
                mask = torch.zeros_like(noisy[:, : config.in_channels - 2 * config.out_channels])
                mask[:, :, 0] = 1
                noisy = torch.cat([noisy, mask, image], dim=1)
            elif noisy.shape[2] > 1:  # a still would leave nothing to learn, so it trains as text-to-image
                noisy, given = torch.cat([image, noisy[:, :, 1:]], dim=2), 1
                timestep = _token_timesteps(timestep, noisy.shape[2:], config.patch_size)

        inputs = {
            "hidden_states": noisy,
            "timestep": timestep,
            "encoder_hidden_states": pad_tokens(batch.text["features"].float(), TEXT_LENGTH),
        }
        if config.image_dim:
            inputs["encoder_hidden_states_image"] = batch.video["image_features"]
        velocity = self.predict(inputs, levels)
        return Losses(mean_squared_error(velocity[:, :, given:], (noise - clean)[:, :, given:]))

    def predict(self, inputs: Tensors, levels: Tensor) -> Tensor:
        velocity: Tensor = self.transformer(**inputs, return_dict=False)[0]
        return velocity


class TwoExpertObjective(WanObjective):
    """Wan 2.2: `transformer` serves the levels from `boundary` up, and `transformer_2` those below."""

    networks = ("transformer", "transformer_2")

    def __init__(self, high: Any, low: Any, boundary: float, statistics: LatentStatistics) -> None:
        super().__init__(high, statistics)
        self.transformer_2 = low
        self.boundary = boundary

    def authors_levels(self, quantiles: Tensor, shape: Shape) -> Tensor:
        """Logit-normal within each expert's range. Half the draws go to each, or one would starve."""
        below = NormalDist().cdf(math.log(self.boundary / (1 - self.boundary)))
        lower, upper = (2 * quantiles).clamp(max=1), (2 * quantiles - 1).clamp(min=0)
        return logit_normal(below * lower + (1 - below) * upper)

    def route(self, level: float, generator: torch.Generator | None = None) -> str:
        is_high = level >= self.boundary - 1e-7  # float32 rounds 0.9 down
        return "transformer" if is_high else "transformer_2"

    def predict(self, inputs: Tensors, levels: Tensor) -> Tensor:
        routes = [self.route(level) for level in levels.tolist()]
        velocities: dict[int, Tensor] = {}
        for name in self.networks:
            if rows := [row for row, route in enumerate(routes) if route == name]:
                share = {key: torch.stack([value[row] for row in rows]) for key, value in inputs.items()}
                velocities.update(zip(rows, getattr(self, name)(**share, return_dict=False)[0], strict=True))
        return torch.stack([velocities[row] for row in range(len(routes))])


def _token_timesteps(timestep: Tensor, size: torch.Size, patch: tuple[int, int, int]) -> Tensor:
    """[B] to [B, tokens], with the first frame's tokens at 0."""
    frames, height, width = (side // step for side, step in zip(size, patch, strict=True))
    is_noisy = torch.arange(frames * height * width, device=timestep.device) >= height * width
    return timestep[:, None] * is_noisy
