"""LTX-Video's flow-matching loss."""

import math
from typing import Any

from torch import Tensor

from reeltune.config.section import Shape
from reeltune.families.base import Batch, Generators, Losses, Objective
from reeltune.families.spec import Geometry
from reeltune.families.tensors import logit_normal, mean_squared_error, normal, per_sample, posterior


def pack(latents: Tensor) -> Tensor:
    """[B, C, f, h, w] to tokens [B, f·h·w, C], with w fastest."""
    return latents.flatten(2).transpose(1, 2)


def unpack(tokens: Tensor, size: tuple[int, int, int]) -> Tensor:
    return tokens.transpose(1, 2).reshape(len(tokens), -1, *size)


class LTXObjective(Objective):
    def __init__(self, transformer: Any, geometry: Geometry) -> None:
        super().__init__()
        self.transformer = transformer
        self.geometry = geometry

    def authors_levels(self, quantiles: Tensor, shape: Shape) -> Tensor:
        tokens = math.prod(self.geometry.latent_size(shape))
        return logit_normal(quantiles, mean=0.95 + 1.1 * (tokens - 1024) / 3072)

    def forward(self, batch: Batch, levels: Tensor, generators: Generators) -> Losses:
        latents = posterior(batch.video["moments"], generators if self.training else None)
        clean = (pack(latents) - batch.video["mean"][:, None]) / batch.video["std"][:, None]
        noise = normal(clean.shape[1:], generators, clean.device)
        sigma = per_sample(levels, clean)
        frames, height, width = latents.shape[2:]
        space = self.geometry.space_ratio
        velocity = self.transformer(
            hidden_states=(1 - sigma) * clean + sigma * noise,
            timestep=1000 * sigma.flatten(),
            encoder_hidden_states=batch.text["features"].float(),
            encoder_attention_mask=batch.text["mask"],
            num_frames=frames,
            height=height,
            width=width,
            rope_interpolation_scale=(self.geometry.time_ratio / batch.fps, space, space),
            return_dict=False,
        )[0]
        return Losses(mean_squared_error(velocity, noise - clean))
