"""Measuring what a pass keeps for its backward pass, and recomputing no more of it than memory requires."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from reeltune.families.base import Batch, Objective
from reeltune.training.frozen import StoredLinear
from reeltune.training.precision import autocast
from reeltune.training.recompute import Mode, is_attention

LEVELS = (0.02, 0.5, 0.98)  # a model may use other blocks at other levels
WORKING_BLOCKS = 2  # one block is recomputed at a time, and its gradients take as much again


@dataclass
class Footprint:
    """The bytes that one pass keeps."""

    blocks: list[dict[Mode, int]]
    elsewhere: int = 0

    def peak(self, modes: Sequence[Mode]) -> int:
        kept = sum(block[mode] for block, mode in zip(self.blocks, modes, strict=True))
        return self.elsewhere + kept + WORKING_BLOCKS * max((b["off"] for b in self.blocks), default=0)


def cheapest_modes(footprints: Sequence[Footprint], budget: float) -> list[Mode]:
    """Attention outputs save the most time for their size, so every block keeps those first."""
    modes: list[Mode] = ["full"] * len(footprints[0].blocks)
    upgrades: tuple[Mode, ...] = ("selective", "off")
    for mode in upgrades:
        for index in reversed(range(len(modes))):
            trial = [*modes[:index], mode, *modes[index + 1 :]]
            if all(footprint.peak(trial) <= budget for footprint in footprints):
                modes = trial
    return modes


def measure(objective: Objective, batch: Batch, dtype: torch.dtype) -> list[Footprint]:
    """Forward passes that count what autograd would keep and then drop it, so they need little memory."""
    moments = next(iter(batch.video.values()))
    footprints = []
    for seed, level in enumerate(LEVELS):
        generators = [torch.Generator().manual_seed(seed) for _ in moments]
        with ExitStack() as stack:
            tally = stack.enter_context(_Tally(objective))
            for index, block in enumerate(objective.blocks()):
                stack.enter_context(block.register_forward_pre_hook(partial(tally.enter_block, index)))
                stack.enter_context(block.register_forward_hook(tally.leave_block))
            stack.enter_context(
                torch.autograd.graph.saved_tensors_hooks(tally.count, lambda _: torch.empty(0))
            )
            with autocast(moments.device, dtype):
                objective(batch, torch.full((len(moments),), level), generators)
        footprints.append(tally.footprint)
    return footprints


def _bytes(values: Any) -> int:
    return sum(value.nbytes for value in tree_leaves(values) if isinstance(value, Tensor))


class _Tally(TorchDispatchMode):
    def __init__(self, objective: Objective) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.footprint = Footprint([{"off": 0, "selective": 0, "full": 0} for _ in objective.blocks()])
        stored = [layer.weight for layer in objective.modules() if isinstance(layer, StoredLinear)]
        self._weights = {weight.untyped_storage().data_ptr() for weight in [*objective.parameters(), *stored]}
        self._block: dict[Mode, int] | None = None
        self._seen: dict[int, torch.UntypedStorage] = {}  # held, so that no address is used twice

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = func(*args, **(kwargs or {}))
        if self._block and is_attention(func):
            self._block["selective"] += _bytes(outputs)
        return outputs

    def count(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage.data_ptr() in self._weights or storage.data_ptr() in self._seen:
            return
        self._seen[storage.data_ptr()] = storage
        if self._block:
            self._block["off"] += storage.nbytes()
        else:
            self.footprint.elsewhere += storage.nbytes()

    def enter_block(self, index: int, *_: object) -> None:
        self._block = self.footprint.blocks[index]

    def leave_block(self, block: object, inputs: object, outputs: object) -> None:
        assert self._block
        self._block["full"] += _bytes(outputs)  # they are the inputs that the next block keeps
        self._block["selective"] += _bytes(outputs)
        self._block = None
        self._seen.clear()
