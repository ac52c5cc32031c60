"""The interface between a model family and everything else.

Nothing outside a family's folder knows its noising, target, sign, layout or normalisation.
"""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from reeltune.config.model import LatentSettings
from reeltune.config.section import Shape
from reeltune.data.pixels import Frames, Pixels, Tracks
from reeltune.errors import UserError
from reeltune.models.pin import ModelFiles

Tensors = dict[str, Tensor]
Generators = Sequence[torch.Generator]  # on the CPU, one per sample, so that batching changes no draw


@dataclass(frozen=True)
class Batch:
    """Cache entries of one bucket, stacked along a new first dimension."""

    video: Tensors  # what `encode_video` gave
    text: Tensors  # what `encode_text` gave, zero-padded along its first dimension to the longest
    shape: Shape
    fps: float


@dataclass(frozen=True)
class Losses:
    total: Tensor  # [B], float32
    parts: Tensors = field(default_factory=dict)  # each [B]; reported, not optimised


@dataclass(frozen=True)
class Request:
    """One video to generate. Texts are cache entries, so that sampling needs no text encoder."""

    text: Tensors
    negative: Tensors
    shape: Shape
    fps: float
    steps: int
    guidance: float
    seed: int
    image: Frames | None = None  # [1, H, W, 3]
    control: Frames | None = None  # [F, H, W, 3]
    tracks: Tracks | None = None  # of the control video, if the user brought them


class Objective(nn.Module, ABC):
    """The networks being trained and their loss. Every weight lives in a direct child module.

    In eval mode the loss draws nothing but noise: the posterior's mode, no dropout, every part scored.
    """

    networks: tuple[str, ...] = ("transformer",)  # pretrained children, which get a LoRA or train in full
    additions: tuple[str, ...] = ()  # children that the base model lacks, which always train in full
    lora_targets: str = r".*blocks\.\d+\.attn[12]\.(to_q|to_k|to_v|to_out\.0)"

    @abstractmethod
    def forward(self, batch: Batch, levels: Tensor, generators: Generators) -> Losses:
        """The loss at `levels`: [B] on the CPU, in (0, 1), where 1 is pure noise."""

    def authors_levels(self, quantiles: Tensor, shape: Shape) -> Tensor:
        """Map uniform draws in (0, 1) to the noise levels that the model's authors train on."""
        return quantiles

    def route(self, level: float, generator: torch.Generator) -> Hashable:
        """Training samples of one bucket and equal routes call the same blocks in the same order.

        A sharded model runs only such samples side by side. `generator` is a copy of the sample's own.
        """
        return None

    def stays_frozen(self, parameter: str) -> bool:
        """Whether full training leaves this parameter alone."""
        return False

    def blocks(self) -> list[nn.Module]:
        """The repeated layers: the units of checkpointing, sharding, offloading and compiling."""
        stacks = [m for name, m in self.named_modules() if name.endswith("blocks")]
        return [block for stack in stacks if isinstance(stack, nn.ModuleList) for block in stack]


class Family(ABC):
    """One pinned model on one device. Encoders load on first use and stay frozen."""

    vae: Any  # a cached property, with its decoding half in `decoder`

    def __init__(self, files: ModelFiles, latents: LatentSettings, device: torch.device) -> None:
        self.files = files
        self.latent_settings = latents
        self.device = device
        self.task = files.model.task
        self.geometry = files.model.geometry
        self.options: Any = files.model.spec.parse_options(files.model.options)

    @abstractmethod
    def encode_video(self, pixels: Pixels) -> Tensors:
        """One cache entry: raw `moments` [2C, f, h, w], and whatever the task is conditioned on."""

    @abstractmethod
    def encode_text(self, text: str) -> Tensors:
        """One cache entry, without padding where the model allows. "" gives the dropped caption."""

    @abstractmethod
    def decode_video(self, entry: Tensors) -> dict[str, Frames]:
        """What a cache entry shows, by the names of the fields of `Pixels`."""

    @abstractmethod
    def objective(self, dtype: torch.dtype) -> Objective:
        """The base model on the CPU, with its pretrained weights in `dtype`. Loads no encoder."""

    @abstractmethod
    def generate(self, objective: Objective, request: Request) -> Frames:
        """Sample and decode a video, through the stock pipeline where there is one."""

    def ready_video(self, moments: Tensor, image_moments: Tensor | None) -> Tensors:
        """What `encode_video` would give, from moments [2C, f, h, w] made elsewhere. Runs no encoder."""
        if self.task != "t2v":
            raise UserError(
                f"model.task: {self.task} needs pixels with this model. Give clips, not ready tensors."
            )
        return {"moments": moments}

    def ready_text(self, features: Tensor, mask: Tensor | None) -> Tensors:
        """What `encode_text` would give, from features [L, D] and a mask [L] made elsewhere."""
        real = torch.ones(len(features), dtype=torch.bool) if mask is None else mask.bool()
        return {"features": features[real], "mask": real[real]}

    def unload_text_encoders(self) -> None:
        """Free the cached properties that are named after the text components."""
        for name in self.files.model.spec.text_encoders:
            vars(self).pop(name, None)


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def load_family(files: ModelFiles, latents: LatentSettings, device: torch.device | None = None) -> Family:
    family: type[Family] = pkgutil.resolve_name(files.model.spec.implementation)
    return family(files, latents, device or default_device())
