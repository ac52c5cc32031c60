"""Loading diffusers and transformers components, strictly and from safetensors only."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import diffusers
import torch
import transformers
from safetensors import SafetensorError

from reeltune.config.model import LatentSettings
from reeltune.errors import UserError
from reeltune.families.single_file import load_single_file
from reeltune.models.pin import ModelFiles

AUTO_TILING_PIXELS = 720 * 1280

for library in (diffusers, transformers):
    library.utils.logging.disable_progress_bar()  # they draw bars into log files too


def load_network(
    network_class: Any,
    files: ModelFiles,
    name: str,
    dtype: torch.dtype,
    *,
    exact: bool = False,
    **config: Any,
) -> Any:
    """A frozen component in eval mode, with `config` laid over its own.

    Missing weights are an error: the libraries would invent them. With `exact`, so are surplus ones.
    """
    path = files.path(name)
    try:
        if path.is_file():
            network, report = load_single_file(network_class, path, files.config(name) | config, dtype)
        else:
            network, report = network_class.from_pretrained(
                path,
                use_safetensors=True,
                variant=files.model.components[name].variant,
                output_loading_info=True,
                **{"torch_dtype" if hasattr(network_class, "load_config") else "dtype": dtype},
                **config,
            )
    except (OSError, SafetensorError, ValueError, RuntimeError) as error:
        raise UserError(
            f"The {name} in {path} cannot be loaded: {str(error).strip()[:400]}\n"
            "Check that it was made for this model, or download it again."
        ) from error
    if missing := report["missing_keys"]:
        raise UserError(
            f"The {name} in {path} lacks {len(missing)} weights of a {network_class.__name__}, "
            f"such as {min(missing)}. Check model.name and model.components."
        )
    if exact and (surplus := report["unexpected_keys"]):
        raise UserError(
            f"The {name} in {path} has {len(surplus)} weights that a {network_class.__name__} would ignore, "
            f"such as {min(surplus)}. Check model.name and model.components."
        )
    return network.requires_grad_(False).eval()


def load_tokenizer(files: ModelFiles, name: str = "tokenizer") -> Any:
    return transformers.AutoTokenizer.from_pretrained(files.path(name))


def load_scheduler(files: ModelFiles) -> Any:
    config = files.config("scheduler", "scheduler_config.json")
    return getattr(diffusers, config["_class_name"]).from_config(config)


def encoder_dtype(device: torch.device) -> torch.dtype:
    """For text encoders, whose released sizes need half precision to fit a GPU."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def wants_tiling(settings: LatentSettings, height: int, width: int) -> bool:
    """Decided by size alone, never by free memory, because tiling changes the latents."""
    return settings.tiling == "on" or (settings.tiling == "auto" and height * width > AUTO_TILING_PIXELS)


@contextmanager
def tiling(vae: Any, enabled: bool) -> Iterator[None]:
    before, vae.use_tiling = vae.use_tiling, enabled
    try:
        yield
    finally:
        vae.use_tiling = before
