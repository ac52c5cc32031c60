"""Mochi's encoders and sampler."""

from functools import cached_property
from typing import Any

import torch
from diffusers import AutoencoderKLMochi, MochiPipeline, MochiTransformer3DModel
from torch import Tensor

from reeltune.data.pixels import Frames, Pixels
from reeltune.families.base import Objective, Request, Tensors
from reeltune.families.loading import load_network, load_scheduler
from reeltune.families.mochi.objective import MochiObjective
from reeltune.families.stock import StockFamily
from reeltune.families.tensors import LatentStatistics


class Mochi(StockFamily):
    vae_class = AutoencoderKLMochi
    text_length = 256

    @cached_property
    def statistics(self) -> LatentStatistics:
        return LatentStatistics(self.files.config("vae"))

    def encode_video(self, pixels: Pixels) -> Tensors:
        return {"moments": self.moments(pixels.video)}

    def encode_text(self, text: str) -> Tensors:
        return self.text_features(text, padded=False) if text else self._no_text()

    def ready_text(self, features: Tensor, mask: Tensor | None) -> Tensors:
        entry = super().ready_text(features, mask)
        return entry if len(entry["mask"]) else self._no_text()

    def _no_text(self) -> Tensors:
        """As its authors drop a caption: no token at all, not the encoding of an empty string."""
        width = self.files.config("transformer")["text_embed_dim"]
        return {"features": torch.zeros(1, width), "mask": torch.tensor([False])}

    def objective(self, dtype: torch.dtype) -> Objective:
        transformer = load_network(MochiTransformer3DModel, self.files, "transformer", dtype)
        return MochiObjective(transformer, self.statistics)

    def generate(self, objective: Objective, request: Request) -> Frames:
        transformer: Any = objective.transformer
        pipeline = MochiPipeline(load_scheduler(self.files), self.vae, None, None, transformer)
        return self.decode(self.statistics.restore(self.sample(pipeline, request, transformer.dtype)))
