"""CogVideoX's encoders and sampler."""

from typing import Any

import torch
from diffusers import (
    AutoencoderKLCogVideoX,
    CogVideoXImageToVideoPipeline,
    CogVideoXPipeline,
    CogVideoXTransformer3DModel,
)
from PIL import Image
from torch import Tensor

from reeltune.data.pixels import Frames, Pixels, Tracks
from reeltune.errors import UserError
from reeltune.families.base import Objective, Request, Tensors
from reeltune.families.cogvideox import takes_image
from reeltune.families.cogvideox.objective import CogVideoXObjective
from reeltune.families.cogvideox.tracker import query_points, track
from reeltune.families.cogvideox.trajectory import TrajectoryObjective, track_entry
from reeltune.families.loading import load_network, load_scheduler
from reeltune.families.stock import StockFamily, first_image


class CogVideoX(StockFamily):
    vae_class = AutoencoderKLCogVideoX
    text_length = 226

    def encode_video(self, pixels: Pixels) -> Tensors:
        entry = {"moments": self.moments(pixels.video)}
        if self.task != "t2v":
            # Encoded alone: this VAE's first latent frame depends on the frames that follow.
            entry["image"] = self.moments(first_image(pixels))
        if self.task == "trajectory":
            entry |= self._tracks(pixels.tracks, pixels.video if pixels.control is None else pixels.control)
        return entry

    def _tracks(self, given: Tracks | None, frames: Frames | None) -> Tensors:
        if given is None:
            assert frames is not None
            given = track(frames, query_points(frames[0], self.options.tracks))
        return track_entry(given)

    def encode_text(self, text: str) -> Tensors:
        # Nothing masks the padding, so its features count as much as the words'.
        return {"features": self.text_features(text, padded=True)["features"]}

    def ready_video(self, moments: Tensor, image_moments: Tensor | None) -> Tensors:
        if self.task == "i2v" and image_moments is not None:
            return {"moments": moments, "image": image_moments}
        return super().ready_video(moments, image_moments)

    def ready_text(self, features: Tensor, mask: Tensor | None) -> Tensors:
        if len(features) != self.text_length:
            raise UserError(
                f"Ready text features have {len(features)} tokens, but CogVideoX needs all "
                f"{self.text_length}, padding included. Encode the captions with its own pipeline."
            )
        return {"features": features}

    def objective(self, dtype: torch.dtype) -> Objective:
        transformer = load_network(CogVideoXTransformer3DModel, self.files, "transformer", dtype)
        parts = (transformer, self.files.config("vae"), load_scheduler(self.files).alphas_cumprod)
        if self.task == "trajectory":
            return TrajectoryObjective(*parts, self.options)
        return CogVideoXObjective(*parts)

    @torch.no_grad()
    def generate(self, objective: Objective, request: Request) -> Frames:
        if isinstance(objective, TrajectoryObjective):
            entry = self._tracks(request.tracks, request.control)
            tracks = {name: tensor[None].to(self.device) for name, tensor in entry.items()}
            with objective.following(tracks, request.shape):
                latents = self._denoise(objective.transformer, request)
        else:
            latents = self._denoise(objective.transformer, request)
        frames = self.geometry.latent_size(request.shape)[0]  # without those that 1.5 puts in front
        return self.decode(latents[:, -frames:].transpose(1, 2) / self.vae.config.scaling_factor)

    def _denoise(self, transformer: Any, request: Request) -> Tensor:
        parts = (None, None, self.vae, transformer, load_scheduler(self.files))
        if not takes_image(transformer.config):
            return self.sample(CogVideoXPipeline(*parts), request, transformer.dtype)
        frames = request.control if request.image is None else request.image
        assert frames is not None
        pipeline, image = CogVideoXImageToVideoPipeline(*parts), Image.fromarray(frames[0])
        # The pipeline hands the VAE its image in the transformer's type.
        upcast = self.vae.encoder.register_forward_pre_hook(lambda _, images: images[0].float())
        with upcast, self.tiled(*request.shape[1:]):
            return self.sample(pipeline, request, transformer.dtype, image=image)
