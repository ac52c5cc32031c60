"""Training a grid of settings in one workspace, so that all of them share its cache."""

import itertools
from pathlib import Path
from typing import Any

from prefect import flow

from reeltune.console import log
from reeltune.errors import StageFailed, UserError
from reeltune.files import write_text
from reeltune.flows.pipeline import pipeline
from reeltune.tracking.sweeps import SweepRun, label
from reeltune.workspace.layout import Workspace
from reeltune.workspace.lock import hold


def combinations(ws: Workspace, grid: dict[str, list[Any]]) -> list[dict[str, Any]]:
    """Every point of the grid, each checked before the first is trained."""
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    for point in points:
        ws.with_overrides(point)
    return points


@flow(name="reeltune-sweep")
def sweep(grid: dict[str, list[Any]], workspace: str = ".") -> list[dict[str, Any]]:
    """Run the pipeline for each combination of settings, as child runs. params.yaml ends as it began.

    Args:
        grid: The values to try for each setting, such as {"train.lr": [0.0001, 0.0003], "seed": [0, 1]}.
        workspace: The workspace's folder, on the machine that runs the flow.
    """
    ws = Workspace.find(Path(workspace))
    points, trials = combinations(ws, grid), []
    with hold(ws), SweepRun(ws, grid) as parent:
        for number, point in enumerate(points, 1):
            log.info("Sweep %d of %d: %s", number, len(points), label(point))
            trials.append(trial := _try(ws, point))
            if trial["run_id"]:
                parent.adopt(trial["run_id"])
    return trials


def _try(ws: Workspace, point: dict[str, Any]) -> dict[str, Any]:
    """A combination that fails, say by diverging, does not stop the others."""
    before = {path: path.read_bytes().decode() for path in (ws.params, ws.model_lock)}
    try:
        outcome = pipeline(str(ws.root), None, point)
        return {"settings": point, "run_id": outcome["run_id"], "error": None}
    except (UserError, StageFailed) as error:
        log.warning("%s failed: %s", label(point), error)
        return {"settings": point, "run_id": None, "error": str(error)}
    finally:
        for path, text in before.items():
            write_text(path, text)
