"""The model card's Python: the trained model in its stock pipeline, sampled as reeltune samples it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from reeltune.config.decode import DecodeSettings
from reeltune.families import presets
from reeltune.families.spec import Usage
from reeltune.models.components import WEIGHTLESS
from reeltune.models.pin import PinnedModel
from reeltune.training.model_folder import full_file, lora_file
from reeltune.training.model_record import ModelRecord

TEMPLATE = """\
{imports}
from diffusers.utils import {utilities}

base = {base!r}  # a hub id, or the path of your copy
folder = "."  # this folder
device, dtype = ("cuda", torch.{dtype}) if torch.cuda.is_available() else ("cpu", torch.float32)

pipeline = diffusers.{pipeline}.from_pretrained(
    base,
{loading})
{adapters}frames = pipeline.to(device)(
{call}).frames[0]
export_to_video(frames, "video.mp4", fps={fps:g})
"""


def diffusers_snippet(record: ModelRecord, usage: Usage, networks: Sequence[str], folder: Path) -> str:
    base, is_lora = record.base, record.train.mode == "lora"
    slots = {name: usage.slots.get(name, name) for name in networks}
    parts = {name: code for name in base.settings.components if (code := _replacement(base, name, usage))}
    if not is_lora:
        parts |= {slot: _trained(name, folder) for name, slot in slots.items()}
    libraries = {"diffusers", "torch", *(code.partition(".")[0] for code in parts.values())}
    takes_image = "image" in base.spec.inputs(base.task)
    return TEMPLATE.format(
        imports="\n".join(f"import {library}" for library in sorted(libraries)),
        utilities="export_to_video, load_image" if takes_image else "export_to_video",
        base=base.location,
        dtype=usage.dtype,
        pipeline=usage.pipeline,
        loading=_arguments(_base_options(base, usage) | parts),
        adapters="".join(_lora(name, slot) for name, slot in slots.items() if is_lora),
        call=_arguments(_call(record, usage) | ({"image": 'load_image("image.png")'} if takes_image else {})),
        fps=record.fps,
    )


def _arguments(code: Mapping[str, str]) -> str:
    return "".join(f"    {name}={value},\n" for name, value in code.items())


def _base_options(base: PinnedModel, usage: Usage) -> dict[str, str]:
    own = [part for part in base.components.values() if part.location == base.location]
    chosen = {"revision": [p.revision for p in own], "variant": [p.variant for p in own]}
    in_float32 = "".join(f', "{name}": torch.float32' for name in usage.float32)
    return {
        **{key: repr(value) for key, values in chosen.items() if (value := next(filter(None, values), None))},
        **{key: repr(value) for key, value in usage.config.items()},
        "torch_dtype": f'{{"default": dtype{in_float32}}}' if in_float32 else "dtype",
    }


def _replacement(base: PinnedModel, name: str, usage: Usage) -> str | None:
    """The code that loads a component which is not the base model's own, if its library can."""
    part, (library, kind) = base.components[name], base.index.get(name, (None, None))
    if library not in ("diffusers", "transformers") or not str(kind).isidentifier():
        return None
    precision = "torch.float32" if name in usage.float32 else "dtype"
    dtype = "" if name.startswith(WEIGHTLESS) else f", torch_dtype={precision}"
    if not part.single_file:
        place = {"subfolder": part.subfolder, "revision": part.revision, "variant": part.variant}
        options = "".join(f", {key}={value!r}" for key, value in place.items() if value)
        return f"{library}.{kind}.from_pretrained({part.location!r}{options}{dtype})"
    is_file = part.location.endswith(".safetensors")
    path = part.location if is_file else str(PurePosixPath(part.location, part.subfolder, part.single_file))
    code = f"diffusers.{kind}.from_single_file({path!r}, config=base, subfolder={name!r}{dtype})"
    return code if library == "diffusers" else None


def _trained(network: str, folder: Path) -> str:
    config = json.loads((folder / full_file(network)).with_name("config.json").read_bytes())
    return (
        f'diffusers.{config["_class_name"]}.from_pretrained(folder, subfolder="{network}", torch_dtype=dtype)'
    )


def _lora(network: str, slot: str) -> str:
    target = "" if slot == "transformer" else f", load_into_{slot}=True"
    return f'pipeline.load_lora_weights(folder, weight_name="{lora_file(network)}"{target})\n'


def _call(record: ModelRecord, usage: Usage) -> dict[str, str]:
    base, fallback = record.base, DecodeSettings()
    preset = presets()[base.settings.name][1].defaults if base.settings.name in presets() else {}
    defaults: dict[str, Any] = {**base.spec.defaults, **preset}
    values = {
        **dict(zip(("num_frames", "height", "width"), record.bucket, strict=True)),
        "num_inference_steps": defaults.get("decode.steps", fallback.steps),
        "guidance_scale": defaults.get("decode.guidance", fallback.guidance),
        **usage.arguments,
    }
    return {
        "prompt": '"PROMPT"',
        "negative_prompt": '""',
        **{name: repr(value) for name, value in values.items()},
        "generator": "torch.Generator().manual_seed(0)",
    }
