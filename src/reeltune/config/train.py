"""How the model is trained."""

from typing import Literal

from reeltune.config.section import Section, setting


class TrainSettings(Section):
    mode: Literal["lora", "full"] = setting("lora", "lora trains an adapter; full trains every weight.")
    steps: int = setting(2000, "Optimiser steps.", ge=1)
    batch_size: int = setting(1, "Samples per step.", ge=1)
    lr: float = setting(1e-4, "Peak learning rate.", gt=0)
    schedule: Literal["constant", "linear", "cosine"] = setting("constant", "constant, linear or cosine.")
    warmup_steps: int = setting(0, "Steps over which the rate rises to its peak.", ge=0)
    betas: tuple[float, float] = setting((0.9, 0.999), "AdamW's decay rates.")
    weight_decay: float = setting(0.01, "AdamW's weight decay, on matrices only.", ge=0)
    max_grad_norm: float | None = setting(1.0, "Gradients are clipped to this norm. null: never.", gt=0)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting("auto", "auto: bf16 on CUDA, else fp32.")
    lora_rank: int = setting(32, "Rank of the adapter.", ge=1)
    lora_alpha: float = setting(32, "The adapter is scaled by alpha / rank.", gt=0)
    lora_targets: str | None = setting(None, "Regex of the layers to adapt. null: attention projections.")
    caption_dropout: float = setting(0.05, "Share of samples trained without their caption.", ge=0, le=1)
    noise_levels: Literal["authors", "uniform", "logit_normal"] = setting(
        "authors", "How noise levels are drawn: authors (the model's own way), uniform or logit_normal."
    )
    noise_shift: float = setting(1, "Above 1 moves the drawn levels towards pure noise.", gt=0)
    log_every: int = setting(10, "Steps between points of the loss curve.", ge=1, neutral=True)
    validate_every: int = setting(250, "Steps between validations. 0: only at the end.", ge=0, neutral=True)
