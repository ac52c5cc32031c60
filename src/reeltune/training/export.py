"""Trained weights as a folder that diffusers reads, and back."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from reeltune.errors import UserError
from reeltune.families.base import Family, Objective, Tensors
from reeltune.files import replacing, write_json
from reeltune.tables import write_record
from reeltune.training.model_record import FILE, ModelRecord
from reeltune.training.trainable import lora_config, trainable_objective, trainable_weights

FULL_WEIGHTS = "diffusion_pytorch_model.safetensors"


def lora_file(network: str) -> str:
    return f"{'pytorch' if network == 'transformer' else network}_lora_weights.safetensors"


def export(objective: Objective, weights: Tensors, record: ModelRecord, folder: Path) -> None:
    """Write a model whose trainable parameters have the values in `weights`. Equal weights, equal bytes."""
    with replacing(folder) as partial:
        partial.mkdir()
        for name in objective.networks:
            if record.train.mode == "lora":
                _save_lora(
                    _within(weights, name), lora_config(objective, record.train), partial / lora_file(name)
                )
            else:
                _save_full(objective.get_submodule(name), _within(weights, name), partial / name)
        for name in objective.additions:
            _save(_within(weights, name), partial / f"{name}.safetensors")
        write_record(partial / FILE, record)


def load_trained(family: Family, folder: Path, dtype: torch.dtype) -> Objective:
    """An exported model on the family's device, in eval mode."""
    record = ModelRecord.read(folder)
    objective = trainable_objective(family, record.train, dtype, record.seed)
    weights = read_export(objective, record, folder)
    if missing := sorted(trainable_weights(objective).keys() - weights.keys()):
        raise UserError(f"{folder} lacks the weight {missing[0]}. Run `dvc checkout` or train again.")
    objective.load_state_dict(weights, strict=False)
    return objective.requires_grad_(False).to(family.device).eval()


def read_export(objective: Objective, record: ModelRecord, folder: Path) -> Tensors:
    """The weights in a model folder, under the objective's own names."""
    weights: Tensors = {}
    for name in objective.networks:
        if record.train.mode == "lora":
            lora = _within(load_file(folder / lora_file(name)), "transformer")
            weights |= {f"{name}.{k.removesuffix('.weight')}.default.weight": v for k, v in lora.items()}
        else:
            weights |= {f"{name}.{k}": v for k, v in load_file(folder / name / FULL_WEIGHTS).items()}
    for name in objective.additions:
        weights |= {f"{name}.{k}": v for k, v in load_file(folder / f"{name}.safetensors").items()}
    return weights


def _within(weights: Tensors, name: str) -> Tensors:
    return {
        key.removeprefix(f"{name}."): value for key, value in weights.items() if key.startswith(f"{name}.")
    }


def _save(weights: Tensors, path: Path, metadata: dict[str, str] | None = None) -> None:
    # A single metadata key keeps the bytes stable: safetensors writes several in random order.
    tensors = {key: value.detach().cpu().contiguous() for key, value in weights.items()}
    save_file(tensors, path, metadata or {"format": "pt"})


def _save_lora(weights: Tensors, config: Any, path: Path) -> None:
    # Without this metadata diffusers silently takes alpha to be the rank.
    described = {f"transformer.{key}": getattr(config, key) for key in ("r", "lora_alpha", "target_modules")}
    renamed = {f"transformer.{key.replace('.default.', '.')}": value for key, value in weights.items()}
    _save(renamed, path, {"lora_adapter_metadata": json.dumps(described)})


def _save_full(network: Any, weights: Tensors, folder: Path) -> None:
    config = json.loads(network.to_json_string())
    config.pop("_name_or_path", None)
    write_json(folder / "config.json", config)
    _save(network.state_dict() | weights, folder / FULL_WEIGHTS)
