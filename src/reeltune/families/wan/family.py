"""Wan's encoders and sampler."""

from functools import cached_property
from typing import Any

import torch
from diffusers import AutoencoderKLWan, WanImageToVideoPipeline, WanPipeline, WanTransformer3DModel
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from PIL import Image
from torch import Tensor
from transformers import CLIPImageProcessor, CLIPVisionModel, UMT5EncoderModel

from reeltune.data.pixels import Frames, Pixels
from reeltune.errors import UserError
from reeltune.families.base import Objective, Request, Tensors
from reeltune.families.loading import load_network, load_scheduler
from reeltune.families.stock import StockFamily, first_image
from reeltune.families.tensors import LatentStatistics, to_video
from reeltune.families.wan import has_condition_channels
from reeltune.families.wan.objective import TEXT_LENGTH, TwoExpertObjective, WanObjective


class Wan(StockFamily):
    vae_class = AutoencoderKLWan
    text_encoder_class = UMT5EncoderModel
    text_length = TEXT_LENGTH

    @cached_property
    def image_encoder(self) -> Any:
        return load_network(CLIPVisionModel, self.files, "image_encoder", torch.float32).to(self.device)

    @cached_property
    def image_processor(self) -> Any:
        # Its defaults are CLIP's own, which serve where the encoder was given as a single file.
        return CLIPImageProcessor.from_dict(self.files.config("image_processor", "preprocessor_config.json"))

    @cached_property
    def statistics(self) -> LatentStatistics:
        return LatentStatistics(self.files.config("vae"))

    @cached_property
    def image_is_first_frame(self) -> bool:
        return not has_condition_channels(self.files.config("transformer"))

    @property
    def boundary(self) -> float | None:
        return self.files.model.index.get("boundary_ratio")

    @torch.no_grad()
    def encode_video(self, pixels: Pixels) -> Tensors:
        entry = {"moments": self.moments(pixels.video)}
        if self.task == "t2v":
            return entry
        image = first_image(pixels)
        entry["image"] = self._image_moments(image, 1 if self.image_is_first_frame else len(pixels.video))
        if "image_encoder" in self.files:
            prepared = self.image_processor(images=Image.fromarray(image[0]), return_tensors="pt")
            layers = self.image_encoder(**prepared.to(self.device), output_hidden_states=True).hidden_states
            entry["image_features"] = layers[-2][0]
        return entry

    def _image_moments(self, image: Frames, frames: int) -> Tensor:
        """Of the image followed by grey frames, whose latents are far from zero."""
        video = to_video(image, self.device, self.vae.dtype)
        video = torch.nn.functional.pad(video, (0, 0, 0, 0, 0, frames - 1))
        with self.tiled(image.shape[1], image.shape[2], self.options.condition_tiling):
            moments: Tensor = self.vae.encode(video).latent_dist.parameters[0]
        return moments

    def encode_text(self, text: str) -> Tensors:
        return {"features": self.text_features(prompt_clean(text), padded=False)["features"]}

    def ready_video(self, moments: Tensor, image_moments: Tensor | None) -> Tensors:
        if self.task == "i2v" and self.image_is_first_frame:
            return {"moments": moments, "image": moments[:, :1] if image_moments is None else image_moments}
        return super().ready_video(moments, image_moments)

    def ready_text(self, features: Tensor, mask: Tensor | None) -> Tensors:
        return {"features": super().ready_text(features, mask)["features"]}

    def objective(self, dtype: torch.dtype) -> Objective:
        if (self.boundary is not None) != ("transformer_2" in self.files):
            raise UserError(
                "Wan 2.2 needs both a transformer_2 and a boundary_ratio in model_index.json, but this model "
                "has only one of them. Download it again, or check model.components."
            )
        transformer = load_network(WanTransformer3DModel, self.files, "transformer", dtype)
        if self.boundary is None:
            return WanObjective(transformer, self.statistics)
        low_noise = load_network(WanTransformer3DModel, self.files, "transformer_2", dtype)
        return TwoExpertObjective(transformer, low_noise, self.boundary, self.statistics)

    def generate(self, objective: Objective, request: Request) -> Frames:
        parts: dict[str, Any] = {name: getattr(objective, name) for name in objective.networks}
        parts |= {"tokenizer": None, "text_encoder": None, "vae": self.vae}
        parts |= {"scheduler": load_scheduler(self.files), "boundary_ratio": self.boundary}
        dtype = parts["transformer"].dtype
        if self.task == "t2v":
            latents = self.sample(WanPipeline(**parts), request, dtype)
        else:
            assert request.image is not None
            if parts["transformer"].config.image_dim:
                parts |= {"image_encoder": self.image_encoder, "image_processor": self.image_processor}
            pipeline = WanImageToVideoPipeline(**parts, expand_timesteps=self.image_is_first_frame)
            with self.tiled(*request.shape[1:], mode=self.options.condition_tiling):
                latents = self.sample(pipeline, request, dtype, image=Image.fromarray(request.image[0]))
        return self.decode(self.statistics.restore(latents))
