"""Keeping the blocks' frozen weights small (fp8) or off the device (in host memory).

diffusers' hooks for both are made for inference: under autograd, each weight that they bring in stays
until the backward pass. Here the backward pass fetches the weight again.
"""

from typing import Any

import torch
from torch import Tensor, nn

from reeltune.config.train import TrainSettings
from reeltune.console import log
from reeltune.families.base import Objective

FP8 = torch.float8_e4m3fn


def shrink_frozen(objective: Objective, recipe: TrainSettings) -> None:
    """Apply `train.fp8` and `train.offload`, a layer at a time, so that no second model is ever held."""
    if not (recipe.fp8 or recipe.offload):
        return
    # Networks that train in full are exported in full, their frozen layers too.
    exported = [objective.get_submodule(name) for name in objective.networks if recipe.mode == "full"]
    untouchable = {module for network in exported for module in network.modules()}
    blocks = [block for block in objective.blocks() if block not in untouchable and _frozen_layers(block)]
    if not blocks:
        log.warning("train.fp8 and train.offload save nothing here: every block is being trained.")
    for index, block in enumerate(blocks):
        on_host = index < recipe.offload * len(blocks)
        for name in _frozen_layers(block) if recipe.fp8 or on_host else ():
            block.set_submodule(name, StoredLinear(block.get_submodule(name), recipe.fp8, on_host))


def _frozen_layers(block: nn.Module) -> list[str]:
    linear = [(name, layer) for name, layer in block.named_modules() if type(layer) is nn.Linear]
    return [name for name, layer in linear if not any(p.requires_grad for p in layer.parameters())]


class StoredLinear(nn.Module):
    """A frozen linear layer whose weight is on the device, at full width, only while it multiplies."""

    weight: Tensor
    scale: Tensor | None

    def __init__(self, layer: Any, fp8: bool, on_host: bool) -> None:
        super().__init__()
        weight, scale = _to_fp8(layer.weight) if fp8 else (layer.weight.detach(), None)
        if on_host:  # as a plain attribute it is out of the reach of `to(device)` and of DDP
            self.weight = weight.pin_memory() if torch.cuda.is_available() else weight
        else:
            self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = layer.bias
        self.register_buffer("scale", scale, persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.is_autocast_enabled(inputs.device.type):
            inputs = inputs.to(torch.get_autocast_dtype(inputs.device.type))
        outputs: Tensor = _Multiply.apply(inputs, self.weight, self.scale, self.bias)
        return outputs


def _to_fp8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Bytes, which every collective carries, and a power of two that saves small weights from underflow."""
    largest = weight.abs().max().float().clamp(min=2**-10)
    scale = (largest / torch.finfo(FP8).max).log2().ceil().exp2()
    return (weight / scale).to(FP8).view(torch.uint8), scale


def _fetch(weight: Tensor, scale: Tensor | None, like: Tensor) -> Tensor:
    weight = weight.to(like.device, non_blocking=True)
    return weight.to(like.dtype) if scale is None else weight.view(FP8).to(like.dtype).mul_(scale)


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(weight, scale)
        return nn.functional.linear(inputs, _fetch(weight, scale, inputs), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        weight, scale = ctx.saved_tensors
        return gradient @ _fetch(weight, scale, gradient), None, None, None
