"""What a whole run will need, from a trial on its largest sample."""

import math
import shutil
from collections.abc import Sequence

from reeltune.config.section import Shape
from reeltune.config.settings import Settings
from reeltune.config.train import TrainSettings
from reeltune.data.records import Sample
from reeltune.tables import Record
from reeltune.training.memory import GIB, remedies
from reeltune.training.trial import StepTrial
from reeltune.workspace.layout import Workspace

TIGHT = 0.9  # of the memory
FORWARD_SHARE = 1 / 3  # of a step's time


class Forecast(Record):
    bucket: Shape
    step_seconds: float
    training_memory_bytes: int
    decoding_memory_bytes: int
    memory_bytes: int
    cache_bytes: int
    checkpoint_bytes: int
    free_disk_bytes: int
    encoding_seconds: float
    training_seconds: float
    warnings: list[str] = []


def checkpoint_bytes(recipe: TrainSettings, trained_bytes: int) -> int:
    """At their most: one is written before the oldest goes. The store, DVC and MLflow each get the result."""
    export = 2 if recipe.mode == "lora" else 1  # a LoRA is also written for ComfyUI
    moments = 2 if recipe.optimiser == "adamw" else 0.5
    each = 1 + moments + bool(recipe.ema_decay) + recipe.keep_best + export
    made = math.ceil(recipe.steps / (recipe.checkpoint_every or recipe.steps))
    return round(trained_bytes * (each * min(made, recipe.keep_checkpoints + 1) + 3 * export))


def training_seconds(settings: Settings, samples: Sequence[Sample], step_seconds: float) -> float:
    """As if every batch were of the largest bucket."""
    recipe, validation = settings.train, settings.validation
    scored = len([sample for sample in samples if sample.split == "val"][: validation.max_samples])
    validations = 1 + math.ceil(recipe.steps / (recipe.validate_every or recipe.steps))
    forwards = validations * scored * validation.evaluation_steps / recipe.batch_size
    return step_seconds * (recipe.steps + FORWARD_SHARE * forwards)


def free_disk_bytes(ws: Workspace) -> int:
    return min(shutil.disk_usage(folder).free for folder in (ws.root, ws.store))


def with_warnings(forecast: Forecast, recipe: TrainSettings, step: StepTrial) -> Forecast:
    disk = forecast.cache_bytes + forecast.checkpoint_bytes
    warnings = {
        f"Training leaves little memory to spare. Settings that help:\n{remedies(recipe)}": (
            forecast.training_memory_bytes > TIGHT * forecast.memory_bytes
        ),
        f"The run will not fit the disk: it needs {disk / GIB:.1f} GiB, and "
        f"{forecast.free_disk_bytes / GIB:.1f} GiB are free. Lower train.keep_checkpoints, run "
        "`reeltune gc`, or point REELTUNE_STORE at another disk.": disk > forecast.free_disk_bytes,
        "The trial's loss was not finite. Use train.precision: bf16 or fp32.": not step["is_finite"],
    }
    return forecast.model_copy(update={"warnings": [text for text, applies in warnings.items() if applies]})
