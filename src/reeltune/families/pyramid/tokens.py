"""Calling diffusers' Flux transformer on frames of mixed resolution."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from reeltune.families.autoregressive import from_patches, to_patches
from reeltune.families.base import Tensors
from reeltune.families.pyramid.flow import TIMESTEPS


def predict(transformer: Any, frames: Sequence[Tensor], text: Tensors, timesteps: Tensor) -> Tensor:
    """The velocity of the last of `frames`, each [B, C, 1, h, w]. The others are its history."""
    height, width = frames[-1].shape[3:]
    tokens = [to_patches(frame)[:, 0] for frame in frames]
    device = tokens[0].device
    positions = token_positions(frames).to(device)
    output = transformer(
        hidden_states=torch.cat(tokens, dim=1),
        encoder_hidden_states=text["features"].float(),
        pooled_projections=text["pooled"].float(),
        timestep=timesteps.to(device) / TIMESTEPS,
        img_ids=positions,
        txt_ids=positions.new_zeros(text["mask"].shape[1], 3),
        joint_attention_kwargs={"attention_mask": attention_mask(positions[:, 0], text["mask"])},
        return_dict=False,
    )[0]
    return from_patches(output[:, None, -tokens[-1].shape[1] :].float(), height, width)


def token_positions(frames: Sequence[Tensor]) -> Tensor:
    """[L, 3]: frame, row and column. A coarse token lies at its centre on the last frame's grid."""
    grids = []
    for number, frame in enumerate(frames):
        scale = frames[-1].shape[3] / frame.shape[3]
        rows, columns = ((torch.arange(side // 2) + 0.5) * scale - 0.5 for side in frame.shape[3:])
        grids.append(torch.cartesian_prod(torch.tensor([float(number)]), rows, columns))
    return torch.cat(grids)


def attention_mask(frame_numbers: Tensor, text_mask: Tensor) -> Tensor:
    """[B, 1, L, L] over text and video: nothing sees a later frame, and padding sees only padding."""
    times = torch.cat([frame_numbers.new_zeros(text_mask.shape[1]), frame_numbers])
    is_real = torch.nn.functional.pad(text_mask.bool(), (0, len(frame_numbers)), value=True)
    return ((times[:, None] >= times) & (is_real[:, :, None] == is_real[:, None]))[:, None]
