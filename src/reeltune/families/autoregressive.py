"""What the families that bring their own sampler have in common."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from reeltune.families.base import Request, Tensors


def to_patches(latents: Tensor) -> Tensor:
    """[B, C, f, h, w] to 2×2 patches [B, f, h·w / 4, 4C], each ordered (row, column, channel)."""
    batch, channels, frames, height, width = latents.shape
    blocks = latents.reshape(batch, channels, frames, height // 2, 2, width // 2, 2)
    return blocks.permute(0, 2, 3, 5, 4, 6, 1).flatten(4).flatten(2, 3)


def from_patches(patches: Tensor, height: int, width: int) -> Tensor:
    batch, frames = patches.shape[:2]
    blocks = patches.reshape(batch, frames, height // 2, width // 2, 2, 2, -1)
    return blocks.permute(0, 6, 1, 2, 4, 3, 5).reshape(batch, -1, frames, height, width)


def guided_texts(request: Request, device: torch.device) -> Tensors:
    """A batch of the prompt and, unless guidance is off, the negative prompt."""
    texts = [request.text, request.negative] if request.guidance > 1 else [request.text]
    return {
        name: pad_sequence([text[name] for text in texts], batch_first=True).to(device) for name in texts[0]
    }


def guide(predictions: Tensor, guidance: float) -> Tensor:
    """One prediction [1, …] from those for `guided_texts`."""
    return predictions[-1:].lerp(predictions[:1], guidance)


def own_precision(network: Any) -> torch.autocast:
    """Lets a half-precision network take the sampler's float32 latents."""
    is_half = network.dtype != torch.float32
    return torch.autocast(network.device.type, network.dtype if is_half else None, enabled=is_half)
