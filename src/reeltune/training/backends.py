"""The choice of kernels: TF32, determinism and the attention back end."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from reeltune.config.train import TrainSettings
from reeltune.errors import UserError, did_you_mean


@contextmanager
def kernels(recipe: TrainSettings) -> Iterator[None]:
    """These switches belong to the whole process, so they are put back afterwards."""
    with ExitStack() as stack:
        libraries: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn]
        for library in libraries:
            stack.callback(setattr, library, "allow_tf32", library.allow_tf32)
            library.allow_tf32 = recipe.tf32
        if recipe.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True)
        if recipe.attention:
            _use_attention(recipe.attention, stack)
        yield


def _use_attention(name: str, stack: ExitStack) -> None:
    from diffusers.models.attention_dispatch import AttentionBackendName, attention_backend

    # Sage attention has no backward pass: it would leave the attention layers untrained.
    known = [backend.value for backend in AttentionBackendName if "sage" not in backend.value]
    if name not in known:
        hint = did_you_mean(name, known) or f" Use one of: {', '.join(known)}."
        raise UserError(f"train.attention: {name} is not a back end that can train.{hint}")
    try:
        stack.enter_context(attention_backend(name))
    except (RuntimeError, ImportError) as error:
        raise UserError(f"train.attention: {error}") from error
