"""How each block runs: what it keeps for the backward pass, and whether it is compiled."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

Mode = Literal["off", "selective", "full"]


@cache
def is_attention(operator: Any) -> bool:
    """Whether this is a fused attention kernel: much to compute, and little to keep."""
    return any(part in str(operator) for part in ("scaled_dot_product", "flash_attn", "efficient_attention"))


def _keep_attention(context: object, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if is_attention(operator) else CheckpointPolicy.PREFER_RECOMPUTE


_SELECTIVE = partial(create_selective_checkpoint_contexts, _keep_attention)


def _off(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _selective(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, context_fn=_SELECTIVE, **kwargs)


def _full(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


class Recomputation:
    """Replaces the blocks' `forward`, which leaves their hooks and their weights' names as they are."""

    def __init__(self, blocks: Sequence[nn.Module], compiled: bool) -> None:
        self.modes: list[Mode] = ["off"] * len(blocks)
        self._blocks = [(block, block.forward) for block in blocks]
        runners = {"off": _off, "selective": _selective, "full": _full}
        # Blocks of one class share the compiled code, so a deep model compiles as quickly as one block.
        self._runners = {mode: torch.compile(run) if compiled else run for mode, run in runners.items()}

    def use(self, modes: Sequence[Mode]) -> None:
        self.modes = list(modes)
        for (block, forward), mode in zip(self._blocks, modes, strict=True):
            block.forward = partial(self._runners[mode], forward)
