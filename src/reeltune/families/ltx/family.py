"""LTX-Video's encoders and sampler."""

from functools import cached_property
from typing import Any

import torch
from diffusers import AutoencoderKLLTXVideo, LTXPipeline, LTXVideoTransformer3DModel
from torch import Tensor
from transformers import T5EncoderModel

from reeltune.data.pixels import Frames, Pixels
from reeltune.families.base import Family, Objective, Request, Tensors
from reeltune.families.framewise import FramewiseVAE
from reeltune.families.loading import (
    encoder_dtype,
    load_network,
    load_scheduler,
    load_tokenizer,
    tiling,
    wants_tiling,
)
from reeltune.families.ltx import starter
from reeltune.families.ltx.objective import LTXObjective, unpack
from reeltune.families.tensors import pad_tokens, posterior, to_frames, to_video

TEXT_LENGTH = 128


class LTX(Family):
    @property
    def is_starter(self) -> bool:
        return self.files.model.location is None

    @cached_property
    def vae(self) -> Any:
        if self.is_starter:
            return FramewiseVAE.load(self.files, starter.LATENT_PACK).to(self.device)
        return load_network(AutoencoderKLLTXVideo, self.files, "vae", torch.float32).to(self.device)

    @cached_property
    def text_encoder(self) -> Any:
        dtype = encoder_dtype(self.device)
        return load_network(T5EncoderModel, self.files, "text_encoder", dtype).to(self.device)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.files)

    @torch.no_grad()
    def encode_video(self, pixels: Pixels) -> Tensors:
        with tiling(self.vae, wants_tiling(self.latent_settings, *pixels.video.shape[1:3])):
            video = to_video(pixels.video, self.device, self.vae.dtype)
            moments = self.vae.encode(video).latent_dist.parameters[0]
        # The statistics are among the VAE's weights. Kept here, they spare training its download.
        std = self.vae.latents_std / self.vae.config.scaling_factor
        return {"moments": moments, "mean": self.vae.latents_mean, "std": std}

    @torch.no_grad()
    def encode_text(self, text: str) -> Tensors:
        tokens = self.tokenizer(
            text, padding="max_length", max_length=TEXT_LENGTH, truncation=True, return_tensors="pt"
        )
        # As in the pipeline, the encoder sees the padding. The transformer masks it, so it is not kept.
        features = self.text_encoder(tokens.input_ids.to(self.device))[0][0].cpu()
        real = tokens.attention_mask[0].bool()
        return {"features": features[real], "mask": real[real]}

    @torch.no_grad()
    def decode_video(self, entry: Tensors) -> dict[str, Frames]:
        return {"video": self._decode(posterior(entry["moments"][None]))}

    def objective(self, dtype: torch.dtype) -> Objective:
        if "transformer" in self.files:
            transformer = load_network(LTXVideoTransformer3DModel, self.files, "transformer", dtype)
        else:
            text_width = self.files.config("text_encoder")["d_model"]
            transformer = starter.make_transformer(self.geometry.channels, text_width).to(dtype)
        return LTXObjective(transformer, self.geometry)

    @torch.no_grad()
    def generate(self, objective: Objective, request: Request) -> Frames:
        transformer: Any = objective.transformer
        scheduler = load_scheduler(self.files) if "scheduler" in self.files else starter.make_scheduler()
        pipeline = LTXPipeline(scheduler, self.vae, None, None, transformer)
        pipeline.set_progress_bar_config(disable=True)

        def padded(tokens: Tensor) -> Tensor:
            return pad_tokens(tokens[None], TEXT_LENGTH).to(self.device, transformer.dtype)

        frames, height, width = request.shape
        tokens = pipeline(
            prompt_embeds=padded(request.text["features"]),
            prompt_attention_mask=padded(request.text["mask"]),
            negative_prompt_embeds=padded(request.negative["features"]),
            negative_prompt_attention_mask=padded(request.negative["mask"]),
            num_frames=frames,
            height=height,
            width=width,
            frame_rate=request.fps,
            num_inference_steps=request.steps,
            guidance_scale=request.guidance,
            generator=torch.Generator().manual_seed(request.seed),
            output_type="latent",
        ).frames
        raw = tokens * self.vae.latents_std / self.vae.config.scaling_factor + self.vae.latents_mean
        return self._decode(unpack(raw, self.geometry.latent_size(request.shape)))

    def _decode(self, latents: Tensor) -> Frames:
        latents = latents.to(self.device, self.vae.dtype)
        timestep = latents.new_zeros(1) if self.vae.config.timestep_conditioning else None
        height, width = (side * self.geometry.space_ratio for side in latents.shape[3:])
        with tiling(self.vae, wants_tiling(self.latent_settings, height, width)):
            return to_frames(self.vae.decode(latents, timestep, return_dict=False)[0])
