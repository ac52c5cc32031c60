"""The model card. Whatever a user named or typed stands quoted inside a code block, so it stays text."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reeltune.training.model_record import ModelRecord
from reeltune.training.snippet import diffusers_snippet

TASKS = {
    "t2v": "text-to-video",
    "i2v": "image-to-video",
    "pose": "pose-guided video",
    "trajectory": "trajectory-guided video",
}


def model_card(
    record: ModelRecord, networks: Sequence[str], folder: Path, metrics: Mapping[str, float]
) -> str:
    """For the weights that `folder` already holds."""
    base = record.base
    kind = (
        {"lora": "A LoRA", "full": "A fully trained model"}[record.train.mode] if networks else "An adapter"
    )
    provenance = {
        "base_model": base.settings.name,
        "base_digest": base.digest,
        "data_digest": record.data_digest,
        "training_files": len(record.trained_on),
        "fingerprint": record.fingerprint,
    }
    settings = {
        "seed": record.seed,
        "data.fps": record.fps,
        "model.task": base.task,
        **{f"model.options.{key}": value for key, value in base.options.items()},
        **{f"model.components.{key}": value for key, value in base.settings.components.items()},
        **{f"train.{key}": value for key, value in _recipe(record).items()},
    }
    rounded = {name: _rounded(value) for name, value in sorted(metrics.items())}
    sections = [
        _front_matter(record),
        f"# {kind} for {TASKS[base.task]}",
        "Trained with reeltune. The base model's licence applies to it.",
        _block(provenance),
        "## Use",
        *_use(record, networks, folder),
        *(["## Metrics", "Of these weights, as training measured them.", _block(rounded)] if metrics else []),
        "## Settings",
        _block(settings),
    ]
    return "\n\n".join(sections) + "\n"


def _recipe(record: ModelRecord) -> dict[str, Any]:
    """The settings that decide the weights, defaults too."""
    fields, values = type(record.train).model_fields, record.train.model_dump(mode="json")
    decisive = {key: value for key, value in values.items() if not fields[key].json_schema_extra}
    return {k: v for k, v in decisive.items() if record.train.mode == "lora" or not k.startswith("lora_")}


def _rounded(value: float) -> float:
    return int(value) if float(value).is_integer() else float(f"{value:.5g}")


def _yaml(values: Mapping[str, Any]) -> str:
    return "\n".join(f"{key}: {json.dumps(value)}" for key, value in values.items())


def _block(values: Mapping[str, Any]) -> str:
    return f"```yaml\n{_yaml(values)}\n```"


def _front_matter(record: ModelRecord) -> str:
    """What the Hugging Face hub reads."""
    base = record.base
    is_on_hub = any(part.revision and part.location == base.location for part in base.components.values())
    fields = {
        **({"base_model": base.location} if is_on_hub else {}),
        "pipeline_tag": TASKS.get(base.task if base.task == "t2v" else "i2v"),
        "tags": ["reeltune", base.family, record.train.mode],
    }
    return f"---\n{_yaml(fields)}\n---"


def _use(record: ModelRecord, networks: Sequence[str], folder: Path) -> list[str]:
    base = record.base
    inputs = "".join(f" --{name} FILE" for name, needed in base.spec.inputs(base.task).items() if needed)
    parts = [
        "In a reeltune workspace:",
        f'```sh\nreeltune generate "PROMPT"{inputs} --weights THIS_FOLDER --output video.mp4\n```',
    ]
    if usage := base.spec.usage(base, record.fps):
        parts += [
            "With diffusers alone:",
            f"```python\n{diffusers_snippet(record, usage, networks, folder)}```",
        ]
    if (folder / "comfyui").exists():
        parts.append("In ComfyUI, load the LoRA in `comfyui/` at strength 1.")
    return parts
