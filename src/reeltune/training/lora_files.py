"""LoRA files, as diffusers and ComfyUI name their layers and record their scale."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from reeltune.errors import UserError
from reeltune.families.base import Tensors

METADATA_KEY = "lora_adapter_metadata"
KEY = re.compile(
    r"(?:transformer\.|(?:model\.)?diffusion_model\.|base_model\.model\.|lora_unet_)?(?P<layer>.+?)"
    r"\.(?:lora_(?P<role>A|B|down|up)(?:\.default)?\.weight|alpha)"
)
ROLES = {"A": "down", "down": "down", "B": "up", "up": "up", None: "alpha"}

Rename = Callable[[str], str | None]


@dataclass(frozen=True)
class Update:
    """What a LoRA adds to one layer's weight: scale · up @ down."""

    down: Tensor  # [rank, in, …]
    up: Tensor  # [out, rank, …]
    scale: float

    def up_at(self, scale: float) -> Tensor:
        """The `up` that gives the same update when it is applied with another scale."""
        return self.up.float() * (self.scale / scale)


def updates_in(weights: Tensors, scale: float) -> dict[str, Update]:
    """By layer, from the parameters that peft added to a network."""
    layers = [key.partition(".lora_A.")[0] for key in weights if ".lora_A." in key]
    return {
        layer: Update(
            weights[f"{layer}.lora_A.default.weight"], weights[f"{layer}.lora_B.default.weight"], scale
        )
        for layer in layers
    }


def for_diffusers(updates: Mapping[str, Update], config: Any) -> tuple[Tensors, dict[str, str]]:
    """Tensors and metadata. Without the metadata diffusers silently takes alpha to be the rank."""
    described = {f"transformer.{key}": getattr(config, key) for key in ("r", "lora_alpha", "target_modules")}
    tensors = {}
    for layer, update in updates.items():
        tensors[f"transformer.{layer}.lora_A.weight"] = update.down
        tensors[f"transformer.{layer}.lora_B.weight"] = update.up
    return tensors, {METADATA_KEY: json.dumps(described)}


def for_comfyui(updates: Mapping[str, Update], rename: Rename) -> Tensors | None:
    """With alpha folded in, which every loader reads alike. None if ComfyUI has no name for a layer."""
    tensors = {}
    for layer, update in updates.items():
        if (native := rename(layer)) is None:
            return None
        tensors[f"diffusion_model.{native}.lora_A.weight"] = update.down
        tensors[f"diffusion_model.{native}.lora_B.weight"] = update.up_at(1)
    return tensors


def read_lora(path: Path, layers: Iterable[str], rename: Rename) -> dict[str, Update]:
    """By the network's own layer names. A tensor that has no place there is an error, never skipped."""
    own = {name.replace(".", "_"): layer for layer in layers for name in (rename(layer), layer) if name}
    found: dict[str, Tensors] = defaultdict(dict)
    with safe_open(path, "pt") as file:
        config = _adapter_config(path, file.metadata() or {})
        for key in file.keys():  # noqa: SIM118
            if not (match := KEY.fullmatch(key)):
                raise UserError(f"{path} is not a plain LoRA: it holds {key}.")
            if not (layer := own.get(match["layer"].replace(".", "_"))):
                raise UserError(f"{path} was made for another model: this one has no {match['layer']}.")
            found[layer][ROLES[match["role"]]] = file.get_tensor(key)
    if not found or any({"down", "up"} - parts.keys() for parts in found.values()):
        raise UserError(f"{path} is not a whole LoRA: each layer needs both of its matrices.")
    return {layer: Update(p["down"], p["up"], _scale(p, config)) for layer, p in found.items()}


def _adapter_config(path: Path, metadata: Mapping[str, str]) -> dict[str, Any]:
    beside = path.with_name("adapter_config.json")  # where peft keeps it
    is_peft = path.stem == "adapter_model" and beside.is_file()
    stored = json.loads(beside.read_bytes() if is_peft else metadata.get(METADATA_KEY, "{}"))
    config = {key.removeprefix("transformer."): value for key, value in stored.items()}
    if config.get("alpha_pattern"):
        raise UserError(f"{path} has a different alpha for each layer, which reeltune does not read.")
    return config


def _scale(parts: Tensors, config: Mapping[str, Any]) -> float:
    rank = len(parts["down"])
    alpha = float(parts.get("alpha", config.get("lora_alpha", rank)))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
