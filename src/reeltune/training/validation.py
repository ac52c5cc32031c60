"""Scoring a model at fixed noise, the same way for every family."""

from collections.abc import Sequence

import torch

from reeltune.config.validate import ValidateSettings
from reeltune.data.batches import by_bucket
from reeltune.data.records import Example
from reeltune.digests import derive_seed
from reeltune.families.base import Objective
from reeltune.training.loader import Loader
from reeltune.training.precision import autocast
from reeltune.training.scores import Score, level_grid


@torch.no_grad()
def score(
    objective: Objective,
    examples: Sequence[Example],
    loader: Loader,
    settings: ValidateSettings,
    device: torch.device,
    dtype: torch.dtype,
) -> list[Score]:
    """Noise is seeded by each sample's key, so no score depends on batching, order or other samples."""
    was_training = objective.training
    objective.eval()
    scores = []
    for rows in by_bucket(examples, settings.batch_size):
        batch = loader.load(rows, [row.captions[0] for row in rows], device)
        results = []
        for index, level in enumerate(level_grid(settings)):
            seeds = [derive_seed("validate", settings.seed, row.key, index) for row in rows]
            generators = [torch.Generator().manual_seed(seed) for seed in seeds]
            with autocast(device, dtype):
                results.append(objective(batch, torch.full((len(rows),), level), generators))
        totals = torch.stack([result.total for result in results], dim=1).tolist()
        parts = {
            name: torch.stack([r.parts[name] for r in results]).mean(0).tolist() for name in results[0].parts
        }
        for place, row in enumerate(rows):
            own_parts = {name: losses[place] for name, losses in parts.items()}
            scores.append(Score(key=row.key, source=row.source, by_level=totals[place], parts=own_parts))
    objective.train(was_training)
    return sorted(scores, key=lambda result: (result.key, result.by_level))
