"""One model on one or many ranks: whole on each (DDP), or in shards (FSDP2)."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from reeltune.config.train import TrainSettings
from reeltune.errors import UserError
from reeltune.families.base import Objective, Tensors, default_device
from reeltune.training.shares import Place

T = TypeVar("T")

THE_END = -1  # in place of a block's index


class Parallel:
    """The ranks. Every method is collective: all ranks call it, in the same order."""

    def __init__(self, recipe: TrainSettings) -> None:
        ddp = DistributedDataParallelKwargs(find_unused_parameters=True)
        self.accelerator = Accelerator(
            cpu=default_device().type == "cpu", mixed_precision="no", kwargs_handlers=[ddp]
        )
        self.device = default_device()
        self.place = Place(self.accelerator.process_index, self.accelerator.num_processes)
        if self.place.count != (expected := recipe.processes * recipe.nodes):
            raise RuntimeError(f"Training was to have {expected} ranks, but has {self.place.count}.")
        self.is_first = self.place.rank == 0
        self.is_sharded = recipe.parallelism == "fsdp" and self.place.count > 1

    def prepare(self, objective: Objective) -> nn.Module:
        """A module that calls the function it is given, with the objective's weights at hand."""
        if not self.is_sharded:
            return self.accelerator.prepare(_Caller(objective))  # type: ignore[no-any-return]
        # Many blocks return views. That is harmful only if a caller changes them in place, and none does.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        # accelerate's own FSDP2 plugin would silently give DDP on the CPU.
        mesh = init_device_mesh(self.device.type, (self.place.count,))
        for index, block in enumerate(objective.blocks()):
            fully_shard(block, mesh=mesh)
            block.register_forward_pre_hook(_in_step_at(index), prepend=True)
        model = _Caller(objective)
        fully_shard(model, mesh=mesh, reshard_after_forward=True)
        model.register_forward_hook(_in_step_at(THE_END), prepend=True)
        return model

    def accumulating(self, model: nn.Module, is_last: bool) -> AbstractContextManager[Any]:
        """DDP exchanges gradients once a step. FSDP does at every pass, or it would hold them whole."""
        return nullcontext() if is_last or self.is_sharded else self.accelerator.no_sync(model)

    def anyone(self, says_so: bool) -> bool:
        """Agreed over the CPU, so the device is not made to wait."""
        return says_so if self.place.count == 1 else bool(_largest([says_so])[0])

    def gather(self, items: list[T]) -> list[T]:
        if self.place.count == 1:
            return items
        shares: list[list[T]] = [[] for _ in range(self.place.count)]
        distributed.all_gather_object(shares, items)
        return [item for share in shares for item in share]

    def whole(self, tensors: Tensors) -> Tensors:
        """Unsharded copies in host memory, on the first rank. The others get none."""
        copies = {}
        for name, tensor in tensors.items():
            full = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            if self.is_first:
                copies[name] = full.detach().to("cpu", copy=True).contiguous()
        return copies


def local(tensor: Tensor) -> Tensor:
    """The values that this rank holds, sharing their memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def placed(whole: Tensor, like: Tensor) -> Tensor:
    """A copy of `whole` on the device of `like`, and sharded as it is."""
    copy = whole.to(like.device, copy=True)
    if isinstance(like, DTensor):
        return distribute_tensor(copy, like.device_mesh, like.placements, src_data_rank=None)
    return copy


class _Caller(nn.Module):
    """Hides the objective's arguments from the wrappers, which would move its CPU tensors to the GPU."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective

    def forward(self, compute: Callable[[], T]) -> T:
        return compute()


def _largest(numbers: list[int]) -> list[int]:
    tensor = torch.tensor(numbers, dtype=torch.int64)
    distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
    return tensor.tolist()


def _in_step_at(index: int) -> Callable[..., None]:
    """Ranks at different blocks of one shape would gather a mixture of their weights, and not notice."""

    def check(*_: object) -> None:
        highest, negated_lowest = _largest([index, -index])
        if highest != -negated_lowest:
            raise UserError(
                "This model's samples take different ways through its blocks, so it cannot be sharded. "
                "Use train.parallelism: ddp."
            )

    return check
