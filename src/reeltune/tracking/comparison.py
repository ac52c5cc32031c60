"""Runs side by side."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from reeltune.errors import UserError
from reeltune.tracking.client import connect
from reeltune.tracking.gate import EXAM
from reeltune.tracking.registry import CHAMPION, MODEL_VERSION, find_run, find_version, trainings
from reeltune.tracking.runs import settings_of
from reeltune.workspace.layout import Workspace

HEADLINES = ("val_loss", "base_val_loss", "train_loss")


def compare(ws: Workspace, references: Sequence[str], last: int) -> dict[str, Any]:
    """What `reeltune compare --json` prints, for the named runs or else the `last` ones."""
    with connect(ws) as client:
        runs = [find_run(client, ws, reference) for reference in references]
        runs = runs or [*itertools.islice(trainings(client, ws), last)][::-1]
        champion = find_version(client, ws.settings.publish.model_name, CHAMPION)
    if not runs:
        raise UserError(
            f"The experiment {ws.settings.publish.experiment} has no runs. Start with `reeltune run`."
        )
    settings = [settings_of(run) for run in runs]
    differing = sorted(
        key for key in set().union(*settings) if len({values.get(key) for values in settings}) > 1
    )
    return {
        "same_validation": len({run.data.tags[EXAM] for run in runs if EXAM in run.data.tags}) <= 1,
        "runs": [
            {
                "run_id": run.info.run_id,
                "name": run.info.run_name,
                "status": run.info.status,
                "version": run.data.tags.get(MODEL_VERSION),
                "is_champion": champion is not None and champion.run_id == run.info.run_id,
                "gate": run.data.tags.get("gate.reason"),
                "settings": {key: values.get(key) for key in differing},
                "losses": _losses(run.data.metrics),
            }
            for run, values in zip(runs, settings, strict=True)
        ],
    }


def _losses(metrics: dict[str, float]) -> dict[str, float | None]:
    names = [name for name in HEADLINES if name in metrics] + sorted(
        n for n in metrics if n.startswith("val/")
    )
    return {name: metrics[name] if math.isfinite(metrics[name]) else None for name in names}
