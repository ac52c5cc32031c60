"""Pyramid Flow's encoders, and how its parts are loaded."""

from functools import cached_property
from typing import Any

import torch
from diffusers import FluxTransformer2DModel
from torch import Tensor
from transformers import CLIPTextModel, T5EncoderModel

from reeltune.data.pixels import Frames, Pixels
from reeltune.errors import UserError
from reeltune.families.autoregressive import own_precision
from reeltune.families.base import Objective, Request, Tensors
from reeltune.families.framewise import FramewiseVAE
from reeltune.families.loading import encoder_dtype, load_network, load_tokenizer
from reeltune.families.pyramid import starter
from reeltune.families.pyramid.flow import Normalisation
from reeltune.families.pyramid.objective import PyramidObjective
from reeltune.families.pyramid.sampling import sample
from reeltune.families.pyramid.vae import CausalVAE
from reeltune.families.stock import StockFamily

# The authors' constants. The scaling_factor in the VAE's config is not used.
NORMALISATION = Normalisation(first=(-0.04, 1.8726), later=(-0.2343, 3.0986))


class PyramidFlow(StockFamily):
    text_encoder_class = CLIPTextModel
    text_length = 128  # of T5

    @property
    def is_starter(self) -> bool:
        return self.files.model.location is None

    @cached_property
    def vae(self) -> Any:
        if self.is_starter:
            return FramewiseVAE.load(self.files).to(self.device)
        return load_network(CausalVAE, self.files, "vae", torch.float32, exact=True).to(self.device)

    @cached_property
    def text_encoder_2(self) -> Any:
        dtype = encoder_dtype(self.device)
        return load_network(T5EncoderModel, self.files, "text_encoder_2", dtype).to(self.device)

    @cached_property
    def tokenizer_2(self) -> Any:
        return load_tokenizer(self.files, "tokenizer_2")

    def encode_video(self, pixels: Pixels) -> Tensors:
        return {"moments": self.moments(pixels.video)}

    @torch.no_grad()
    def encode_text(self, text: str) -> Tensors:
        """Nothing is padded: T5 and the transformer mask padding, and CLIP pools before it."""
        features = self.text_encoder_2(self._tokens(self.tokenizer_2, text, self.text_length))[0][0]
        if self.is_starter:
            features, pooled = starter.TEXT_GAIN * features, starter.POOLED_GAIN * features.mean(0)
        else:
            tokens = self._tokens(self.tokenizer, text, self.text_encoder.config.max_position_embeddings)
            pooled = self.text_encoder(tokens).pooler_output[0]
        mask = torch.ones(len(features), dtype=torch.bool)
        return {"features": features.cpu(), "mask": mask, "pooled": pooled.cpu()}

    def ready_text(self, features: Tensor, mask: Tensor | None) -> Tensors:
        raise UserError(
            "Pyramid Flow also needs CLIP's pooled features, which ready tensors lack. Give captions instead."
        )

    def objective(self, dtype: torch.dtype) -> Objective:
        if "transformer" in self.files:
            transformer = load_network(FluxTransformer2DModel, self.files, "transformer", dtype, exact=True)
        else:
            text_width = self.files.config("text_encoder_2")["d_model"]
            transformer = starter.make_transformer(self.geometry.channels, text_width).to(dtype)
        normalisation = starter.NORMALISATION if self.is_starter else NORMALISATION
        return PyramidObjective(transformer, normalisation, self.options)

    @torch.no_grad()
    def generate(self, objective: Objective, request: Request) -> Frames:
        assert isinstance(objective, PyramidObjective)
        size = (self.geometry.channels, *self.geometry.latent_size(request.shape))
        with own_precision(objective.transformer):
            latents = sample(objective, request, size, self.device)
        return self.decode(objective.normalisation.undo(latents))

    def _tokens(self, tokenizer: Any, text: str, limit: int) -> Any:
        return tokenizer(text, max_length=limit, truncation=True, return_tensors="pt").input_ids.to(
            self.device
        )
