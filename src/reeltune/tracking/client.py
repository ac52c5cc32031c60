"""Opening the tracking store."""

import os
from pathlib import Path
from typing import Any

from filelock import FileLock

from reeltune.workspace.layout import Workspace


def local_database(ws: Workspace) -> Path:
    return ws.home / "mlflow.db"


def tracking_uri(ws: Workspace) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{local_database(ws)}"


def open_client(ws: Workspace) -> Any:
    from mlflow import MlflowClient

    lock = ws.home / ".reeltune/mlflow.lock"
    with FileLock(lock):  # two processes that create the database together break it
        return MlflowClient(tracking_uri(ws), tracking_uri(ws))


def experiment_id(client: Any, ws: Workspace) -> str:
    name = ws.settings.publish.experiment
    if experiment := client.get_experiment_by_name(name):
        if experiment.lifecycle_stage != "active":
            client.restore_experiment(experiment.experiment_id)
        return str(experiment.experiment_id)
    is_server = tracking_uri(ws).startswith(("http://", "https://"))
    return str(client.create_experiment(name, None if is_server else (ws.home / "mlartifacts").as_uri()))
