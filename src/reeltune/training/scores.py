"""Validation losses, sample by sample, and their averages. Imports no torch."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

from reeltune.config.validate import ValidateSettings
from reeltune.data.records import Example
from reeltune.tables import Record


class Score(Record):
    key: str
    source: str
    by_level: list[float]
    parts: dict[str, float] = {}  # each averaged over the levels

    @property
    def loss(self) -> float:
        return statistics.fmean(self.by_level)


def level_grid(settings: ValidateSettings) -> list[float]:
    """The midpoints of equal intervals, so that low and high noise both count."""
    return [(index + 0.5) / settings.evaluation_steps for index in range(settings.evaluation_steps)]


def validation_examples(examples: Iterable[Example], settings: ValidateSettings) -> list[Example]:
    """The samples to score. Keys are hashes, so the first few are a fair and stable choice."""
    held_out = (example for example in examples if example.split == "val")
    return sorted(held_out, key=lambda example: (example.key, example.captions))[: settings.max_samples]


def summarise(scores: Sequence[Score], settings: ValidateSettings) -> dict[str, float]:
    """Metrics by their MLflow names. A part is averaged over the samples that have it."""
    values: dict[str, list[float]] = defaultdict(list)
    for score in scores:
        values["val_loss"].append(score.loss)
        for level, loss in zip(level_grid(settings), score.by_level, strict=True):
            values[f"val/level_{level:.4g}"].append(loss)
        for part, loss in score.parts.items():
            values[f"val/{part}"].append(loss)
    return {name: statistics.fmean(losses) for name, losses in values.items()}
