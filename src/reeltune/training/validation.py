"""Scoring a model at fixed noise, the same way for every family."""

import math
from collections.abc import Sequence

import torch

from reeltune.config.validate import ValidateSettings
from reeltune.console import log
from reeltune.data.batches import by_bucket
from reeltune.data.records import Example
from reeltune.digests import derive_seed
from reeltune.errors import UserError
from reeltune.families.base import Batch, Objective
from reeltune.training.loader import Loader
from reeltune.training.precision import autocast
from reeltune.training.scores import Score, in_order, level_grid
from reeltune.training.shares import ALONE, Place


@torch.no_grad()
def score(
    objective: Objective,
    examples: Sequence[Example],
    loader: Loader,
    settings: ValidateSettings,
    device: torch.device,
    dtype: torch.dtype,
    *,
    place: Place = ALONE,
) -> list[Score]:
    """The scores of this rank's share of `examples`.

    Noise is seeded by each sample's key, so no score depends on batching, order or other samples.
    """
    was_training = objective.training
    objective.eval()
    scores = []
    try:
        for bucket in by_bucket(examples, max(len(examples), 1)):
            for rows, counted in place.passes(bucket, settings.batch_size):
                batch = loader.load(rows, [row.captions[0] for row in rows], device)
                with autocast(device, dtype):
                    results = _score_batch(objective, rows, batch, settings)[:counted]
                _report_non_finite(results, batch, loader)
                scores += results
    finally:
        objective.train(was_training)
    return in_order(scores)


def _score_batch(
    objective: Objective, rows: Sequence[Example], batch: Batch, settings: ValidateSettings
) -> list[Score]:
    results = []
    for index, level in enumerate(level_grid(settings)):
        seeds = [derive_seed("validate", settings.seed, row.key, index) for row in rows]
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        results.append(objective(batch, torch.full((len(rows),), level), generators))
    totals = torch.stack([result.total for result in results], dim=1).tolist()
    parts = {
        name: torch.stack([result.parts[name] for result in results if name in result.parts]).mean(0).tolist()
        for name in {name: None for result in results for name in result.parts}
    }
    return [
        Score(key=row.key, source=row.source, by_level=totals[i], parts={n: v[i] for n, v in parts.items()})
        for i, row in enumerate(rows)
    ]


def _report_non_finite(scores: Sequence[Score], batch: Batch, loader: Loader) -> None:
    for row, result in enumerate(scores):
        inputs = [*batch.video.items(), *batch.text.items()]
        if broken := [name for name, tensor in inputs if not tensor[row].isfinite().all()]:
            raise UserError(
                f"{loader.clip_names([result.source])} was encoded to NaN or infinite values "
                f"(in {' and '.join(broken)}). Replace it, or take it out of the dataset."
            )
        if not math.isfinite(result.loss):
            log.warning("The validation loss of %s is not finite.", loader.clip_names([result.source]))
