"""Weights that come as one bare `.safetensors` file, as ComfyUI keeps them.

diffusers' `from_single_file` looks configs up on the hub, passes over missing weights and casts the modules
that must stay float32. So only its key conversions are used here.
"""

import re
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors.torch import load_file
from torch import Tensor

QUANTISATION_SCALE = re.compile(r"(^|\.)(scaled_fp8|scale_weight|weight_scale)$")


def load_single_file(
    network_class: Any, path: Path, config: dict[str, Any], dtype: torch.dtype
) -> tuple[Any, dict[str, set[str]]]:
    """The network, and a report like `from_pretrained`'s. Raises ValueError if the file does not fit."""
    weights = load_file(path)  # mapped, not read
    if any(map(QUANTISATION_SCALE.search, weights)):
        raise ValueError("its weights are quantised with scales. Give the bf16 or fp16 file.")
    if not hasattr(network_class, "load_config"):
        network, report = network_class.from_pretrained(
            None,
            config=network_class.config_class.from_dict(config),
            state_dict=weights,
            dtype=dtype,
            output_loading_info=True,
        )
        return network, report

    with init_empty_weights():
        network = network_class.from_config(config)
    expected = network.state_dict()
    if not expected.keys() <= weights.keys():
        weights = _with_diffusers_names(weights, network)
    _check_layout(weights, network)
    cast = {key: _cast(weights.pop(key), key, network, dtype) for key in expected if key in weights}
    network.load_state_dict(cast, strict=False, assign=True)
    return network, {"missing_keys": expected.keys() - cast.keys(), "unexpected_keys": set(weights)}


def _with_diffusers_names(weights: dict[str, Tensor], network: Any) -> dict[str, Tensor]:
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    kind = type(network).__name__
    if kind not in SINGLE_FILE_LOADABLE_CLASSES:
        raise ValueError(f"diffusers reads a {kind} only under its own key names.")
    try:
        convert = SINGLE_FILE_LOADABLE_CLASSES[kind]["checkpoint_mapping_fn"]
        return dict(convert(checkpoint=weights, config=dict(network.config)))
    except (KeyError, IndexError) as error:
        raise ValueError(f"it holds no {kind}: {error} is missing.") from None


def _check_layout(weights: dict[str, Tensor], network: Any) -> None:
    expected = network.state_dict()
    ignored = network._keys_to_ignore_on_load_unexpected or []
    for key, weight in weights.items():
        if key in expected and weight.shape != expected[key].shape:
            raise ValueError(f"{key} is {list(weight.shape)}, not {list(expected[key].shape)}.")
        in_a_block = key.partition(".")[0].endswith("blocks")
        if key not in expected and in_a_block and not any(re.search(name, key) for name in ignored):
            raise ValueError(f"the base model has no place for {key}.")


def _cast(weight: Tensor, key: str, network: Any, dtype: torch.dtype) -> Tensor:
    stays_float32 = set(key.split(".")) & set(network._keep_in_fp32_modules or ())
    return weight.to(torch.float32 if stays_float32 else dtype) if weight.is_floating_point() else weight
