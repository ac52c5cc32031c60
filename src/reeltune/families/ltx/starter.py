"""The parts of the starter model that are made here, not downloaded."""

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, LTXVideoTransformer3DModel

LATENT_PACK = 2
TEXT_GAIN = 16.0  # T5-small's features are too faint for the default initialisation


def make_transformer(channels: int, text_width: int) -> LTXVideoTransformer3DModel:
    """The same untrained weights every time: this is the base that runs are compared with."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        transformer = LTXVideoTransformer3DModel(
            in_channels=channels,
            out_channels=channels,
            num_attention_heads=4,
            attention_head_dim=24,
            cross_attention_dim=96,
            num_layers=3,
            caption_channels=text_width,
        )
    transformer.caption_projection.linear_1.weight.data *= TEXT_GAIN
    return transformer


def make_scheduler() -> FlowMatchEulerDiscreteScheduler:
    return FlowMatchEulerDiscreteScheduler(shift=3.0)
