"""Mochi's flow-matching loss. Its time runs the other way: from noise at 0 to data at 1000."""

from typing import Any

from torch import Tensor

from reeltune.families.base import Batch, Generators, Losses, Objective
from reeltune.families.tensors import LatentStatistics, flow_noised, mean_squared_error, posterior


class MochiObjective(Objective):
    def __init__(self, transformer: Any, statistics: LatentStatistics) -> None:
        super().__init__()
        self.transformer = transformer
        self.statistics = statistics

    def forward(self, batch: Batch, levels: Tensor, generators: Generators) -> Losses:
        latents = posterior(batch.video["moments"], generators if self.training else None)
        clean = self.statistics.normalise(latents)
        noisy, noise = flow_noised(clean, levels, generators)
        velocity = self.transformer(
            hidden_states=noisy,
            timestep=1000 * (1 - levels.to(clean.device, non_blocking=True)),
            encoder_hidden_states=batch.text["features"].float(),
            encoder_attention_mask=batch.text["mask"],
            return_dict=False,
        )[0]
        return Losses(mean_squared_error(velocity, clean - noise))
