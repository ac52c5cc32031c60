"""Tensor steps that every family takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from reeltune.data.pixels import Frames
from reeltune.families.base import Generators


def to_video(frames: Frames, device: torch.device, dtype: torch.dtype) -> Tensor:
    """uint8 [F, H, W, 3] to [1, 3, F, H, W] in [−1, 1]. The floats are made on the device."""
    video = torch.from_numpy(frames).to(device).permute(3, 0, 1, 2)[None].contiguous()
    return (video.float() / 127.5 - 1).to(dtype)


def to_frames(video: Tensor) -> Frames:
    """[1, 3, F, H, W] in [−1, 1] to uint8 [F, H, W, 3]."""
    levels = ((video[0].float() + 1) * 127.5).round().clamp(0, 255)
    return levels.to(torch.uint8).permute(1, 2, 3, 0).contiguous().cpu().numpy()


def normal(shape: Sequence[int], generators: Generators, device: torch.device) -> Tensor:
    """Standard normal noise [B, *shape], each sample's from its own generator."""
    noise = torch.stack([torch.randn(tuple(shape), generator=generator) for generator in generators])
    return noise.to(device, non_blocking=True)


def uniform(generators: Generators) -> Tensor:
    """One draw in [0, 1) per sample: [B] on the CPU."""
    return torch.stack([torch.rand((), generator=generator) for generator in generators])


def posterior(moments: Tensor, generators: Generators | None = None) -> Tensor:
    """Moments [B, 2C, …] to raw latents [B, C, …]: a sample, or without generators the mode."""
    mean, log_variance = moments.float().chunk(2, dim=1)
    if generators is None:
        return mean
    std = (0.5 * log_variance.clamp(-30, 20)).exp()
    return mean + std * normal(mean.shape[1:], generators, mean.device)


class LatentStatistics:
    """The mean and deviation of each latent channel, from a VAE's config. Latents are [B, C, f, h, w]."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.mean = torch.tensor(config["latents_mean"]).view(-1, 1, 1, 1)
        scale: float = config.get("scaling_factor", 1)
        self.std = torch.tensor(config["latents_std"]).view(-1, 1, 1, 1) / scale

    def normalise(self, raw: Tensor) -> Tensor:
        mean, std = (values.to(raw.device, non_blocking=True) for values in (self.mean, self.std))
        return (raw - mean) / std

    def restore(self, latents: Tensor) -> Tensor:
        return latents * self.std.to(latents.device) + self.mean.to(latents.device)


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """[B] shaped and placed to broadcast over `like`."""
    return values.to(like.device, non_blocking=True).view(-1, *[1] * (like.ndim - 1))


def flow_noised(clean: Tensor, levels: Tensor, generators: Generators) -> tuple[Tensor, Tensor]:
    """The point (1 − σ)·clean + σ·noise, and that noise."""
    noise, sigma = normal(clean.shape[1:], generators, clean.device), per_sample(levels, clean)
    return (1 - sigma) * clean + sigma * noise, noise


def mean_squared_error(prediction: Tensor, target: Tensor) -> Tensor:
    """[B], in float32."""
    return (prediction.float() - target.float()).square().flatten(1).mean(1)


def logit_normal(quantiles: Tensor, mean: float = 0.0) -> Tensor:
    return torch.sigmoid(mean + torch.special.ndtri(quantiles))


def shifted(levels: Tensor, shift: float) -> Tensor:
    return shift * levels / (1 + (shift - 1) * levels)


def pad_tokens(tokens: Tensor, length: int) -> Tensor:
    """[B, L, …] zero-padded to [B, length, …]."""
    padding = tokens.new_zeros(tokens.shape[0], length - tokens.shape[1], *tokens.shape[2:])
    return torch.cat([tokens, padding], dim=1)
