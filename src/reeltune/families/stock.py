"""What the families that diffusers has pipelines for share: a video VAE, a T5 encoder and sampling."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import T5EncoderModel

from reeltune.console import progress
from reeltune.data.pixels import Frames, Pixels
from reeltune.errors import UserError
from reeltune.families.base import Family, Request, Tensors
from reeltune.families.loading import encoder_dtype, load_network, load_tokenizer, tiling, wants_tiling
from reeltune.families.tensors import pad_tokens, posterior, to_frames, to_video


def first_image(pixels: Pixels) -> Frames:
    """The image that a sample is conditioned on: [1, H, W, 3]."""
    return pixels.video[:1] if pixels.image is None else pixels.image


class StockFamily(Family):
    vae_class: ClassVar[Any]
    text_encoder_class: ClassVar[Any] = T5EncoderModel
    text_length: int  # in tokens, as the pipeline pads and cuts them

    @cached_property
    def vae(self) -> Any:
        return load_network(self.vae_class, self.files, "vae", torch.float32).to(self.device)

    @cached_property
    def text_encoder(self) -> Any:
        dtype = encoder_dtype(self.device)
        return load_network(self.text_encoder_class, self.files, "text_encoder", dtype).to(self.device)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.files)

    @contextmanager
    def tiled(self, height: int, width: int, mode: str | None = None) -> Iterator[None]:
        """The VAE tiles frames of this size as `mode` says, which by default is `latents.tiling`."""
        settings = self.latent_settings.model_copy(update={"tiling": mode} if mode else {})
        with tiling(self.vae, wants_tiling(settings, height, width)):
            yield

    @torch.no_grad()
    def moments(self, frames: Frames) -> Tensor:
        """[2C, f, h, w]."""
        with self.tiled(*frames.shape[1:3]):
            posteriors = self.vae.encode(to_video(frames, self.device, self.vae.dtype)).latent_dist
        moments: Tensor = posteriors.parameters[0]
        return moments

    @torch.no_grad()
    def decode(self, latents: Tensor, *arguments: Any) -> Frames:
        """Raw latents [1, C, f, h, w] to frames. `arguments` go to the VAE."""
        height, width = (side * self.geometry.space_ratio for side in latents.shape[3:])
        with self.tiled(height, width):
            latents = latents.to(self.device, self.vae.dtype)
            return to_frames(self.vae.decode(latents, *arguments, return_dict=False)[0])

    def decode_video(self, entry: Tensors) -> dict[str, Frames]:
        shown = {"video": entry["moments"]}
        if "image" in entry:
            shown["image"] = entry["image"][:, :1]
        return {name: self.decode(posterior(moments[None])) for name, moments in shown.items()}

    @torch.no_grad()
    def text_features(self, text: str, padded: bool) -> Tensors:
        """`features` [L, D] and the `mask` [L] of real tokens.

        Where the pipeline masks the encoder, padding changes no feature, so it need not be computed.
        """
        padding = "max_length" if padded else False
        tokens = self.tokenizer(
            text, padding=padding, max_length=self.text_length, truncation=True, return_tensors="pt"
        )
        features = self.text_encoder(tokens.input_ids.to(self.device))[0][0].cpu()
        return {"features": features, "mask": tokens.attention_mask[0].bool()}

    def ready_text(self, features: Tensor, mask: Tensor | None) -> Tensors:
        entry = super().ready_text(features, mask)
        if len(entry["features"]) > self.text_length:
            raise UserError(
                f"Ready text features have {len(entry['features'])} tokens, but this model takes at most "
                f"{self.text_length}. Encode the captions with its own pipeline."
            )
        return entry

    def sample(self, pipeline: Any, request: Request, dtype: torch.dtype, **arguments: Any) -> Tensor:
        """Run a pipeline on cached text, in the transformer's `dtype`, up to its normalised latents."""
        for prefix, entry in (("", request.text), ("negative_", request.negative)):
            text = {name: pad_tokens(t[None], self.text_length).to(self.device) for name, t in entry.items()}
            arguments[f"{prefix}prompt_embeds"] = text["features"].to(dtype)
            if "mask" in text:
                arguments[f"{prefix}prompt_attention_mask"] = text["mask"]
        frames, height, width = request.shape
        pipeline.set_progress_bar_config(disable=True)
        with progress("Sampling", request.steps) as advance:
            latents: Tensor = pipeline(
                callback_on_step_end=lambda *_: advance("") or {},
                num_frames=frames,
                height=height,
                width=width,
                num_inference_steps=request.steps,
                guidance_scale=request.guidance,
                generator=torch.Generator().manual_seed(request.seed),
                output_type="latent",
                **arguments,
            ).frames
        return latents.float()
