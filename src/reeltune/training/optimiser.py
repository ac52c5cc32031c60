"""AdamW with loss scaling, clipping and skipping, and its state as plain named tensors."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from reeltune.config.train import TrainSettings
from reeltune.errors import UserError
from reeltune.families.base import Tensors
from reeltune.training.parallel import placed
from reeltune.training.schedule import learning_rate

QUANTISED_PARTS = ("codes", "scale", "qmap")  # of an 8-bit moment


class Optimiser:
    def __init__(
        self, weights: Tensors, recipe: TrainSettings, accelerator: Accelerator, dtype: torch.dtype
    ) -> None:
        self.weights, self.recipe, self.accelerator = weights, recipe, accelerator
        self.adamw = _adamw(list(weights.values()), recipe)
        # accelerate's own scaler exists only on a GPU, where no test can follow it.
        self.scaler = torch.amp.GradScaler(accelerator.device.type, enabled=dtype == torch.float16)

    def backward(self, loss: Tensor) -> None:
        # The factor is 1, or NaN with the loss: then every rank learns of it through the gradients.
        self.accelerator.backward(self.scaler.scale(loss * (1 + 0 * loss.detach())))

    def step(self, number: int) -> Tensor:
        """Update the weights, unless the gradients' norm is not finite. Returns that norm, on the device."""
        self.scaler.unscale_(self.adamw)
        limit = self.recipe.max_grad_norm or float("inf")
        norm: Tensor = self.accelerator.clip_grad_norm_(self.weights.values(), limit)
        rate = learning_rate(number, self.recipe)
        for group in self.adamw.param_groups:
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
        if self.scaler.is_enabled():
            self.scaler.step(self.adamw)
            self.scaler.update()
        elif self.recipe.optimiser == "adamw":
            self.adamw.found_inf = (~norm.isfinite()).float()  # the fused kernel skips, and the host runs on
            self.adamw.step()
        elif norm.isfinite():
            self.adamw.step()
        self.adamw.zero_grad()
        return norm

    def skip(self) -> Tensor:
        self.adamw.zero_grad()
        return torch.tensor(torch.nan, device=self.accelerator.device)

    def state(self) -> Tensors:
        tensors: Tensors = {}
        for name, weight in self.weights.items():
            for kind, value in self.adamw.state.get(weight, {}).items():
                parts = {f"/{part}": getattr(value, part) for part in QUANTISED_PARTS if hasattr(value, part)}
                tensors |= {f"{name}/{kind}{part}": tensor for part, tensor in (parts or {"": value}).items()}
        return tensors

    def load_state(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        quantised: dict[tuple[str, str], Tensors] = defaultdict(dict)
        for key, tensor in tensors:
            name, kind, *part = key.split("/")
            weight = self.weights[name]
            if part:
                quantised[name, kind][part[0]] = tensor.to(weight.device, copy=True)
            elif kind == "step":
                is_fused = self.recipe.optimiser == "adamw"
                self.adamw.state[weight][kind] = tensor.to(weight.device if is_fused else "cpu", copy=True)
            else:
                self.adamw.state[weight][kind] = placed(tensor, weight)
        for (name, kind), parts in quantised.items():
            moment = _torchao().subclass_8bit.OptimState8bit(**parts, signed=kind == "exp_avg")
            self.adamw.state[self.weights[name]][kind] = moment


def _adamw(weights: list[Tensor], recipe: TrainSettings) -> Any:
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": recipe.weight_decay},
        {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    if recipe.optimiser == "adamw_8bit":
        return _torchao().AdamW8bit(groups, recipe.lr, recipe.betas)
    return torch.optim.AdamW(groups, recipe.lr, recipe.betas, fused=True)


def _torchao() -> Any:
    try:
        from torchao import optim
    except ImportError:
        raise UserError("train.optimiser: adamw_8bit needs the 8bit extra: pip install '.[8bit]'") from None
    return optim
