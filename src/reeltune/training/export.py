"""Trained weights as a folder that diffusers reads, and back."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from reeltune.config.train import TrainSettings
from reeltune.families.base import Family, Objective, Tensors
from reeltune.files import replacing, write_json, write_text
from reeltune.tables import write_record
from reeltune.training.card import model_card
from reeltune.training.frozen import shrink_frozen
from reeltune.training.initial import load_export
from reeltune.training.lora_files import for_comfyui, for_diffusers, updates_in
from reeltune.training.model_folder import addition_file, comfyui_file, full_file, lora_file
from reeltune.training.model_record import FILE, ModelRecord
from reeltune.training.trainable import lora_config, trainable_objective


def export(
    objective: Objective,
    weights: Tensors,
    record: ModelRecord,
    folder: Path,
    metrics: Mapping[str, float] | None = None,
) -> None:
    """Write a model whose trainable parameters have the values in `weights`. Equal weights, equal bytes."""
    record = record.model_copy(update={"base": record.base.portable()})
    with replacing(folder) as partial:
        for name in objective.networks:
            if record.train.mode == "lora":
                _save_lora(_within(weights, name), objective, record, partial, name)
            else:
                _save_full(_within(weights, name), objective.get_submodule(name), partial / full_file(name))
        for name in objective.additions:
            _save(_within(weights, name), partial / addition_file(name))
        write_record(partial / FILE, record)
        write_text(partial / "README.md", model_card(record, objective.networks, partial, metrics or {}))


def load_trained(
    family: Family, folder: Path, dtype: torch.dtype, budget: TrainSettings | None = None
) -> Objective:
    """An exported model, ready for inference."""
    record = ModelRecord.read(folder)
    if record.train.mode == "lora":
        objective = trainable_objective(family, record.train, dtype, record.seed)
    else:  # only training needs the networks in float32
        objective = family.objective(dtype)
        for name in objective.additions:
            objective.get_submodule(name).float()
    load_export(objective, folder, record)
    return for_inference(objective, family.device, budget)


def for_inference(
    objective: Objective, device: torch.device, budget: TrainSettings | None = None
) -> Objective:
    """Frozen and in eval mode, with no more weights on `device` than training by `budget` keeps there."""
    objective.requires_grad_(False)
    if budget:  # what fp8 saves is offloaded instead, so that the results stay those of the export
        resident = (1 - budget.offload) / (2 if budget.fp8 else 1)
        shrink_frozen(objective, TrainSettings(offload=1 - resident))
    return objective.to(device).eval()


def _within(weights: Tensors, name: str) -> Tensors:
    prefix = f"{name}."
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}


def _save(weights: Tensors, path: Path, metadata: dict[str, str] | None = None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = {key: value.detach().cpu().contiguous() for key, value in weights.items()}
    # A single metadata key keeps the bytes stable: safetensors writes several in random order.
    save_file(tensors, path, metadata or {"format": "pt"})


def _save_lora(weights: Tensors, objective: Objective, record: ModelRecord, folder: Path, name: str) -> None:
    updates = updates_in(weights, record.train.lora_alpha / record.train.lora_rank)
    tensors, metadata = for_diffusers(updates, lora_config(objective, record.train))
    _save(tensors, folder / lora_file(name), metadata)
    # Without its additions the LoRA is only half of the model, and ComfyUI has no place for them.
    if not objective.additions and (renamed := for_comfyui(updates, record.base.spec.comfyui_layer)):
        _save(renamed, folder / comfyui_file(name))


def _save_full(weights: Tensors, network: Any, path: Path) -> None:
    config = json.loads(network.to_json_string())
    config.pop("_name_or_path", None)
    write_json(path.with_name("config.json"), config)
    _save(network.state_dict() | weights, path)
