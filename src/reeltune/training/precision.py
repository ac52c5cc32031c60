"""The floating-point type that a model computes in."""

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return DTYPES[precision]
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    # The cache would hold a copy of every trained weight, and make a recomputation differ from its pass.
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)
