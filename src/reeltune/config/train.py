"""How the model is trained."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from reeltune.config.section import Section, setting

Decay = Annotated[float, Field(ge=0, lt=1)]


class TrainSettings(Section):
    mode: Literal["lora", "full"] = setting("lora", "lora trains an adapter; full trains every weight.")
    init_from: str | None = setting(None, "An earlier LoRA or model to start from.", min_length=1)
    steps: int = setting(2000, "Optimiser steps.", ge=1)
    batch_size: int = setting(1, "Samples per optimiser step, over all processes together.", ge=1)
    lr: float = setting(1e-4, "Peak learning rate.", gt=0)
    schedule: Literal["constant", "linear", "cosine"] = setting("constant", "constant, linear or cosine.")
    warmup_steps: int = setting(0, "Steps over which the rate rises to its peak.", ge=0)
    optimiser: Literal["adamw", "adamw_8bit"] = setting("adamw", "adamw, or adamw_8bit (the 8bit extra).")
    betas: tuple[Decay, Decay] = setting((0.9, 0.999), "AdamW's decay rates.")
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
    ema_decay: float | None = setting(
        None, "Validate and export a moving average of the weights, such as 0.999.", gt=0, lt=1
    )
    keep_best: bool = setting(False, "Export the weights with the lowest validation loss, not the last.")
    patience: int | None = setting(None, "Stop after this many validations without a new best.", ge=1)

    log_every: int = setting(10, "Steps between points of the loss curve.", ge=1, neutral=True)
    validate_every: int = setting(250, "Steps between validations. 0: only at the end.", ge=0, neutral=True)
    checkpoint_every: int = setting(
        250, "Steps between checkpoints. 0: only at the end or when stopped.", ge=0, neutral=True
    )
    keep_checkpoints: int = setting(3, "How many of the latest checkpoints stay on disk.", ge=1, neutral=True)
    sample_videos: bool = setting(
        False, "Generate decode.prompts at each checkpoint, beside the base model's.", neutral=True
    )

    micro_batch_size: int | None = setting(
        None, "Most samples a process takes at once; gradients accumulate. null: all.", ge=1, neutral=True
    )
    gradient_checkpointing: Literal["auto", "off", "selective", "full"] = setting(
        "auto", "auto (as little as fits), off, selective (keeps attention outputs) or full.", neutral=True
    )
    fp8: bool = setting(False, "Store the blocks' frozen weights in 8 bits while training.")
    offload: float = setting(
        0, "Share of the blocks whose frozen weights wait in host memory.", ge=0, le=1, neutral=True
    )

    processes: int = setting(1, "Processes on each machine: one per GPU.", ge=1, neutral=True)
    nodes: int = setting(1, "Machines. All but this one run `reeltune join`.", ge=1, neutral=True)
    parallelism: Literal["ddp", "fsdp"] = setting(
        "ddp", "ddp gives every process the whole model; fsdp shards it.", neutral=True
    )

    compile: bool = setting(False, "torch.compile each block.", neutral=True)
    attention: str | None = setting(
        None, "A diffusers attention back end, such as flash. null: PyTorch chooses.", neutral=True
    )
    tf32: bool = setting(True, "Let CUDA multiply float32 matrices in TF32.", neutral=True)
    deterministic: bool = setting(False, "Use only CUDA kernels that repeat exactly. Slower.", neutral=True)

    @property
    def watches_validation(self) -> bool:
        """Whether validation losses decide which weights come out."""
        return self.keep_best or self.patience is not None

    @field_validator("gradient_checkpointing", mode="before")
    @classmethod
    def _accept_a_switch(cls, value: object) -> object:
        return ("full" if value else "off") if isinstance(value, bool) else value

    @field_validator("lora_targets")
    @classmethod
    def _is_a_regex(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"It is not a regular expression: {error}") from None
        return pattern

    @field_validator("init_from")
    @classmethod
    def _outlives_the_stage(cls, path: str | None) -> str | None:
        if path and Path(os.path.normpath(path)).is_relative_to("outputs/model"):
            raise ValueError("Training replaces outputs/model. Copy it elsewhere and start from the copy")
        return path

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.parallelism == "fsdp" and self.offload:
            raise ValueError("train.offload does not combine with train.parallelism: fsdp. Use one of them")
        if self.parallelism == "fsdp" and self.optimiser == "adamw_8bit":
            raise ValueError("train.parallelism: fsdp shards the optimiser; use train.optimiser: adamw")
        if self.patience and not self.validate_every:
            raise ValueError("train.patience counts validations, so train.validate_every cannot be 0")
        return self
