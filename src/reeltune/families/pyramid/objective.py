"""Pyramid Flow's loss. Training scores one frame of a sample at one stage; validation scores them all."""

import itertools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from reeltune.families.base import Batch, Generators, Losses, Objective, Tensors
from reeltune.families.pyramid import PyramidOptions
from reeltune.families.pyramid.flow import STAGES, Normalisation, endpoints, history, pyramid
from reeltune.families.pyramid.tokens import predict
from reeltune.families.tensors import mean_squared_error, normal, per_sample, posterior, uniform

STAGE_SHARES = (0.25, 0.5, 0.25)
MOST_HISTORY_NOISE = 1 / 3  # teaches the model to go on from its own imperfect frames


class PyramidObjective(Objective):
    """A noise level is the ratio within a stage: 1 at the stage's start and 0 at its end."""

    lora_targets = r".*blocks\.\d+\.attn\.(to_[qkv]|to_out\.0|add_[qkv]_proj|to_add_out)"

    def __init__(self, transformer: Any, normalisation: Normalisation, options: PyramidOptions) -> None:
        super().__init__()
        self.transformer = transformer
        self.normalisation = normalisation
        self.options = options

    def forward(self, batch: Batch, levels: Tensor, generators: Generators) -> Losses:
        raw = posterior(batch.video["moments"], generators if self.training else None)
        score = self._score_one if self.training else self._score_all
        return score(pyramid(self.normalisation.apply(raw)), batch.text, levels, generators)

    def _score_all(
        self, clean: list[Tensor], text: Tensors, ratios: Tensor, generators: Generators
    ) -> Losses:
        parts: Tensors = {}
        total = clean[0].new_zeros(len(ratios))
        for stage, share in enumerate(STAGE_SHARES):
            by_position = {}
            for position in range(clean[0].shape[2]):
                frames = self._frames(clean, stage, position)
                loss = self._loss(frames, stage, text, ratios, generators)
                by_position[f"stage_{stage}/position_{position}"] = loss
            mean = torch.stack(list(by_position.values())).mean(0)
            parts |= {f"stage_{stage}": mean, **by_position}
            total = total + share * mean
        return Losses(total, parts)

    def _score_one(
        self, clean: list[Tensor], text: Tensors, ratios: Tensor, generators: Generators
    ) -> Losses:
        # Samples whose frames have the same sizes share a pass. With sharded weights each gets its own,
        # because every rank must then make equally many.
        is_sharded = any(isinstance(block, FSDPModule) for block in self.blocks())
        passes: dict[tuple[int, int], dict[int, list[Tensor]]] = defaultdict(dict)
        for row, generator in enumerate(generators):
            stage, position = self._choose(clean[0].shape[2], generator)
            frames = self._frames([level[row : row + 1] for level in clean], stage, position)
            passes[stage, row if is_sharded else len(frames)][row] = frames

        losses: dict[int, Tensor] = {}
        for (stage, _), samples in passes.items():
            rows = list(samples)
            frames = [torch.cat(same_age) for same_age in zip(*samples.values(), strict=True)]
            own_text = {name: tensor[rows] for name, tensor in text.items()}
            loss = self._loss(frames, stage, own_text, ratios[rows], [generators[row] for row in rows])
            losses.update(zip(rows, loss, strict=True))
        return Losses(torch.stack([losses[row] for row in range(len(generators))]))

    def _choose(self, length: int, generator: torch.Generator) -> tuple[int, int]:
        """A stage and a position."""
        positions = [self.options.first_frame_weight, *itertools.repeat(1.0, length - 1)]
        stage, position = (
            int(torch.multinomial(torch.tensor(weights), 1, generator=generator))
            for weights in (STAGE_SHARES, positions)
        )
        return stage, position

    def _frames(self, clean: list[Tensor], stage: int, position: int) -> list[Tensor]:
        past = history(clean, stage, position, self.options.max_history)
        return [*past, clean[stage][:, :, position : position + 1]]

    def _loss(
        self, frames: list[Tensor], stage: int, text: Tensors, ratios: Tensor, generators: Generators
    ) -> Tensor:
        *past, clean = frames
        if self.training:
            share = per_sample(MOST_HISTORY_NOISE * uniform(generators), clean)
            past = [frame.lerp(normal(frame.shape[1:], generators, frame.device), share) for frame in past]
        start, end = endpoints(stage, clean, normal(clean.shape[1:], generators, clean.device))
        noisy = end.lerp(start, per_sample(ratios, clean))
        velocity = predict(self.transformer, [*past, noisy], text, STAGES[stage].timestep(ratios))
        return mean_squared_error(velocity, start - end)
