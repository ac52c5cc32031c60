"""LTX-Video's flow-matching loss, for text, first-frame and pose conditioning."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from reeltune.config.model import Task
from reeltune.config.section import Shape
from reeltune.families.base import Batch, Generators, Losses, Objective, Tensors
from reeltune.families.ltx.pose import PoseAdapter
from reeltune.families.spec import Geometry
from reeltune.families.tensors import flow_noised, logit_normal, mean_squared_error, posterior

Size = tuple[int, int, int]


def pack(latents: Tensor) -> Tensor:
    """[B, C, f, h, w] to tokens [B, f·h·w, C], with w fastest."""
    return latents.flatten(2).transpose(1, 2)


def unpack(tokens: Tensor, size: Size) -> Tensor:
    return tokens.transpose(1, 2).reshape(len(tokens), -1, *size)


def normalised(latents: Tensor, entries: Tensors) -> Tensor:
    """Raw latents to the transformer's tokens, by the statistics that the entries carry."""
    return (pack(latents) - entries["mean"][:, None]) / entries["std"][:, None]


class LTXObjective(Objective):
    def __init__(
        self, transformer: Any, geometry: Geometry, task: Task = "t2v", causal_time: bool = False
    ) -> None:
        """With `causal_time`, a latent frame is placed at its first pixel frame, as from version 0.9.5."""
        super().__init__()
        self.transformer = transformer
        self.geometry = geometry
        self.task = task
        self.causal_time = causal_time
        if task == "pose":
            self.additions = ("pose_adapter",)
            self.pose_adapter = PoseAdapter(geometry.channels, transformer.proj_in.out_features)

    def authors_levels(self, quantiles: Tensor, shape: Shape) -> Tensor:
        tokens = math.prod(self.geometry.latent_size(shape))
        return logit_normal(quantiles, mean=0.95 + 1.1 * (tokens - 1024) / 3072)

    def forward(self, batch: Batch, levels: Tensor, generators: Generators) -> Losses:
        sampling = generators if self.training else None
        size = self.geometry.latent_size(batch.shape)
        clean = normalised(posterior(batch.video["moments"], sampling), batch.video)
        noisy, noise = flow_noised(clean, levels, generators)
        timestep = 1000 * levels.to(clean.device, non_blocking=True)

        given = 0  # leading tokens that are shown clean and not scored
        if self.task == "i2v" and size[0] > 1:  # a still would leave nothing to predict
            image = normalised(posterior(batch.video["image"], sampling), batch.video)
            given = image.shape[1]
            noisy = torch.cat([image, noisy[:, given:]], dim=1)
            timestep = timestep[:, None] * (torch.arange(noisy.shape[1], device=noisy.device) >= given)

        with self.steered_by(batch.video):
            velocity = self.transformer(
                hidden_states=noisy,
                timestep=timestep,
                encoder_hidden_states=batch.text["features"].float(),
                encoder_attention_mask=batch.text["mask"],
                return_dict=False,
                **self._positions(size, batch.fps, noisy),
            )[0]
        return Losses(mean_squared_error(velocity[:, given:], (noise - clean)[:, given:]))

    @contextmanager
    def steered_by(self, entries: Tensors) -> Iterator[None]:
        """For the pose task, add the adapter's output to the transformer's embedded input."""
        if self.task != "pose":
            yield
            return
        residual = self.pose_adapter(
            *(normalised(posterior(entries[n]), entries) for n in ("control", "image"))
        )
        with self.transformer.proj_in.register_forward_hook(lambda _, __, out: out + residual.to(out.dtype)):
            yield

    def _positions(self, size: Size, fps: float, tokens: Tensor) -> dict[str, Any]:
        """The transformer's rope arguments: seconds and pixels."""
        time, space = self.geometry.time_ratio, self.geometry.space_ratio
        if not self.causal_time:
            sides = dict(zip(("num_frames", "height", "width"), size, strict=True))
            return {**sides, "rope_interpolation_scale": (time / fps, space, space)}
        frame, y, x = torch.cartesian_prod(*(torch.arange(n, device=tokens.device) for n in size)).float().T
        seconds = (time * (frame - 1) + 1).clamp(min=0) * (1 / fps)
        return {"video_coords": torch.stack([seconds, space * y, space * x]).expand(len(tokens), -1, -1)}
