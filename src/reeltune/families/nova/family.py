"""NOVA's encoders, and how its parts are loaded."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import PhiModel, T5EncoderModel

from reeltune.data.pixels import Frames, Pixels
from reeltune.families.autoregressive import own_precision
from reeltune.families.base import Objective, Request, Tensors
from reeltune.families.framewise import LATENT_STD, FramewiseVAE
from reeltune.families.loading import encoder_dtype, load_network
from reeltune.families.nova import starter, time_halvings
from reeltune.families.nova.diffusion import diffusion_of
from reeltune.families.nova.objective import NOVAObjective
from reeltune.families.nova.sampling import sample
from reeltune.families.nova.transformer import NOVATransformer
from reeltune.families.nova.vae import WindowedVAE
from reeltune.families.stock import StockFamily


class NOVA(StockFamily):
    text_length = 256

    @property
    def is_starter(self) -> bool:
        return self.files.model.location is None

    @cached_property
    def vae(self) -> Any:
        if time_halvings(self.files.config("vae")):
            return load_network(WindowedVAE, self.files, "vae", torch.float32, exact=True).to(self.device)
        return FramewiseVAE.load(self.files).to(self.device)

    @cached_property
    def text_encoder(self) -> Any:
        kind = T5EncoderModel if self.is_starter else PhiModel
        return load_network(kind, self.files, "text_encoder", encoder_dtype(self.device)).to(self.device)

    def encode_video(self, pixels: Pixels) -> Tensors:
        return {"moments": self.moments(pixels.video)}

    def encode_text(self, text: str) -> Tensors:
        if not text:  # no tokens, which leaves the transformer's stored table as it is
            features = torch.zeros(0, self.text_encoder.config.hidden_size, dtype=self.text_encoder.dtype)
            return {"features": features, "mask": torch.zeros(0, dtype=torch.bool)}
        entry = self.text_features(text, padded=False)
        return entry | {"features": starter.TEXT_GAIN * entry["features"]} if self.is_starter else entry

    def objective(self, dtype: torch.dtype) -> Objective:
        if "transformer" in self.files:
            transformer = load_network(
                NOVATransformer, self.files, "transformer", dtype, exact=True, **self._stored_mixer()
            )
        else:
            text_width = self.files.config("text_encoder")["d_model"]
            transformer = starter.make_transformer(self.geometry.channels, text_width).to(dtype)
        scheduler = self.files.config("scheduler", "scheduler_config.json") or starter.SCHEDULER
        scale = self.files.config("vae").get("scaling_factor", 1 / LATENT_STD)
        return NOVAObjective(transformer, diffusion_of(scheduler), scale, self.options)

    @torch.no_grad()
    def generate(self, objective: Objective, request: Request) -> Frames:
        assert isinstance(objective, NOVAObjective)
        size = (self.geometry.channels, *self.geometry.latent_size(request.shape))
        with own_precision(objective.transformer):
            latents = sample(objective, request, size, self.device)
        return self.decode(latents / objective.latent_scale)

    def _stored_mixer(self) -> dict[str, int]:
        """The mixer's rank as the weights have it, since a config may leave it out."""
        shapes: dict[str, list[int]] = {}
        path = self.files.path("transformer")
        for file in [path] if path.is_file() else path.glob("*.safetensors"):
            # Loading reports a damaged file.
            with suppress(SafetensorError), safe_open(file, "pt") as weights:
                shapes |= {key: weights.get_slice(key).get_shape() for key in weights.keys()}  # noqa: SIM118
        if lora := shapes.get("video_encoder.mixer.lora.weight"):
            return {"video_mixer_rank": lora[0]}
        return {"video_mixer_rank": -1} if "video_encoder.mixer.proj.weight" in shapes else {}
