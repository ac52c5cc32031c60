"""The MLflow run that groups a sweep's trainings."""

from collections.abc import Mapping
from typing import Any, Self

from reeltune.tracking.client import connect, experiment_id
from reeltune.tracking.runs import Run, as_text, status_after
from reeltune.workspace.layout import Workspace


def label(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={as_text(value)}" for key, value in settings.items())


class SweepRun:
    def __init__(self, ws: Workspace, grid: Mapping[str, list[Any]]) -> None:
        self._ws = ws
        with connect(ws) as client:
            entity = client.create_run(experiment_id(client, ws), run_name=f"sweep {', '.join(grid)}"[:200])
            self._run = Run(client, ws, entity)
            self._run.log_params(grid)

    def adopt(self, run_id: str) -> None:
        with connect(self._ws) as client:
            client.set_tag(run_id, "mlflow.parentRunId", self._run.id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with connect(self._ws):
            self._run.set_status(status_after(kind))
