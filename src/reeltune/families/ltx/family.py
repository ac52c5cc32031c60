"""LTX-Video's encoders and sampler."""

from functools import cached_property
from typing import Any, cast

import diffusers
import torch
from diffusers import AutoencoderKLLTXVideo, LTXVideoTransformer3DModel
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from torch import Tensor

from reeltune.config.model import LatentSettings
from reeltune.data.pixels import Frames, Pixels
from reeltune.errors import UserError
from reeltune.families.base import Objective, Request, Tensors
from reeltune.families.framewise import FramewiseVAE
from reeltune.families.loading import load_network, load_scheduler
from reeltune.families.ltx import CONDITION_PIPELINE, starter, stock_usage
from reeltune.families.ltx.objective import LTXObjective, normalised, pack, unpack
from reeltune.families.stock import StockFamily, first_image
from reeltune.families.tensors import normal, posterior
from reeltune.models.pin import ModelFiles


class LTX(StockFamily):
    def __init__(self, files: ModelFiles, latents: LatentSettings, device: torch.device) -> None:
        super().__init__(files, latents, device)
        self.is_starter = files.model.location is None
        # From 0.9.5 the stock pipeline encodes text and places frames differently, and so must training.
        self.is_condition_model = files.model.pipeline == CONDITION_PIPELINE
        self.text_length = 256 if self.is_condition_model else 128

    @cached_property
    def vae(self) -> Any:
        if self.is_starter:
            return FramewiseVAE.load(self.files, starter.LATENT_PACK).to(self.device)
        return load_network(AutoencoderKLLTXVideo, self.files, "vae", torch.float32).to(self.device)

    def encode_video(self, pixels: Pixels) -> Tensors:
        conditions = self._conditions(first_image(pixels), pixels.control)
        return {"moments": self.moments(pixels.video), **conditions, **self._statistics()}

    def ready_video(self, moments: Tensor, image_moments: Tensor | None) -> Tensors:
        if self.task == "pose":
            raise UserError("model.task: pose needs control videos. Give clips, not ready tensors.")
        # The VAE is causal: a clip's first latent frame is its first frame encoded alone.
        image = (moments if image_moments is None else image_moments)[:, :1]
        return {"moments": moments, **({"image": image} if self.task == "i2v" else {}), **self._statistics()}

    def encode_text(self, text: str) -> Tensors:
        # Before 0.9.5 the encoder sees the padding. The transformer masks it, so it is not kept.
        entry = self.text_features(text, padded=not self.is_condition_model)
        return {name: tensor[entry["mask"]] for name, tensor in entry.items()}

    def decode_video(self, entry: Tensors) -> dict[str, Frames]:
        shown = {"video": entry["moments"]} | {n: entry[n] for n in ("control", "image") if n in entry}
        return {name: self._decode(posterior(moments[None])) for name, moments in shown.items()}

    def objective(self, dtype: torch.dtype) -> Objective:
        if "transformer" in self.files:
            transformer = load_network(LTXVideoTransformer3DModel, self.files, "transformer", dtype)
        else:
            text_width = self.files.config("text_encoder")["d_model"]
            transformer = starter.make_transformer(self.geometry.channels, text_width).to(dtype)
        return LTXObjective(transformer, self.geometry, self.task, causal_time=self.is_condition_model)

    @torch.no_grad()
    def generate(self, objective: Objective, request: Request) -> Frames:
        model, usage = cast(LTXObjective, objective), stock_usage(self.files.model, request.fps)
        scheduler = load_scheduler(self.files) if "scheduler" in self.files else starter.make_scheduler()
        pipeline = getattr(diffusers, usage.pipeline)(scheduler, self.vae, None, None, model.transformer)
        if self.is_starter:
            pipeline.check_inputs = lambda **_: None  # it insists on the released VAE's multiple of 32

        entry = self._conditions(request.image, request.control) | self._statistics()
        entries = {name: tensor[None] for name, tensor in entry.items()}
        start = self._first_frame(request, entries) if self.task == "i2v" else {}
        with model.steered_by(entries), self.tiled(*request.shape[1:]):
            result = self.sample(pipeline, request, model.transformer.dtype, **usage.arguments, **start)
        tokens = pack(result) if self.is_condition_model else result
        size = self.geometry.latent_size(request.shape)
        return self._decode(unpack(tokens * entry["std"] + entry["mean"], size))

    def _first_frame(self, request: Request, entries: Tensors) -> Tensors:
        """The pipeline's arguments for image-to-video."""
        if self.is_condition_model:
            return {"image": torch.from_numpy(request.image).permute(0, 3, 1, 2) / 255}
        # The older pipeline would hand the VAE the image in the transformer's dtype. These are its draws.
        generator = torch.Generator().manual_seed(request.seed)
        image = normalised(DiagonalGaussianDistribution(entries["image"]).sample(generator), entries)
        size = (self.geometry.channels, *self.geometry.latent_size(request.shape))
        noise = pack(normal(size, [generator], self.device))
        return {"latents": torch.cat([image, noise[:, image.shape[1] :]], dim=1)}

    def _conditions(self, image: Frames | None, control: Frames | None) -> Tensors:
        given = {"image": image, "control": control}
        return {
            name: self.moments(cast(Frames, given[name])) for name in self.files.model.spec.inputs(self.task)
        }

    def _statistics(self) -> Tensors:
        """They are among the VAE's weights. Kept in each entry, they spare training its download."""
        return {"mean": self.vae.latents_mean, "std": self.vae.latents_std / self.vae.config.scaling_factor}

    def _decode(self, latents: Tensor) -> Frames:
        is_timed = self.vae.config.timestep_conditioning
        return self.decode(latents, torch.zeros(1, device=self.device) if is_timed else None)
