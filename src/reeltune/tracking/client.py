"""Opening the tracking store."""

import os
import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from reeltune.digests import digest
from reeltune.environment import set_defaults
from reeltune.errors import Unreachable, UserError
from reeltune.files import replacing
from reeltune.workspace.layout import Workspace
from reeltune.workspace.remote import without_logins

PROBE_SECONDS = 10
UI_PORT = 5000
ARTIFACTS = "mlartifacts"
ARTIFACT_COLUMNS = [
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
]


def local_database(ws: Workspace) -> Path:
    return ws.home / "mlflow.db"


def tracking_uri(ws: Workspace) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{local_database(ws)}"


def server_url() -> str | None:
    """The tracking server's address, fit to show; None if the store is a database."""
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    return without_logins(uri).rstrip("/") if uri.startswith(("http://", "https://")) else None


def run_url(run_id: str) -> str:
    """Where a browser finds the run. Inside a container network that differs from the tracking address."""
    base = os.environ.get("REELTUNE_MLFLOW_URL") or server_url() or f"http://127.0.0.1:{UI_PORT}"
    return f"{base.rstrip('/')}/#/runs/{run_id}"


def store_id(ws: Workspace) -> str:
    """Changes when runs would go elsewhere, as they do when the local database has been deleted."""
    shared = without_logins(os.environ.get("MLFLOW_TRACKING_URI", ""))
    return digest(shared or local_database(ws).exists())


@contextmanager
def connect(ws: Workspace) -> Iterator[Any]:
    """An `MlflowClient`. Within the block, a failure of the store becomes a message."""
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException
    from requests import RequestException

    set_defaults({"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2"})  # the default of 7 takes four minutes
    if url := server_url():
        _probe(url)
    elif not os.environ.get("MLFLOW_TRACKING_URI"):
        _ready_database(ws)
    try:
        yield MlflowClient(tracking_uri(ws), tracking_uri(ws))
    except (MlflowException, RequestException) as error:
        raise _explained(error, without_logins(tracking_uri(ws))) from None


def _probe(url: str) -> None:
    import requests

    try:
        requests.get(f"{url}/health", timeout=PROBE_SECONDS)
    except requests.exceptions.SSLError:
        pass  # it answers, and MLflow has certificate settings of its own
    except requests.RequestException:
        raise Unreachable(
            f"MLFLOW_TRACKING_URI: the server at {url} does not answer. Start it or mend the address, "
            "then run the command again. Finished work is kept."
        ) from None


def _explained(error: Exception, store: str) -> UserError:
    text = without_logins(str(error))
    if re.search(r"\b40[13]\b|UNAUTHENTICATED|PERMISSION_DENIED", text):
        return UserError(
            f"MLflow at {store} refused the request. Set MLFLOW_TRACKING_USERNAME and "
            "MLFLOW_TRACKING_PASSWORD to a login that may use this experiment and model."
        )
    is_transient = re.search("Max retries exceeded|timeout|Connection|database is locked", text)
    return (Unreachable if is_transient else UserError)(f"MLflow at {store} failed: {text[:500]}")


def _ready_database(ws: Workspace) -> None:
    """MLflow cannot mend a database whose creation was killed, or raced by another process."""
    from mlflow import MlflowClient

    with FileLock(ws.home / ".reeltune/mlflow.lock"):
        if not local_database(ws).exists():
            with replacing(local_database(ws)) as partial:
                MlflowClient(f"sqlite:///{partial}").search_experiments()
        _follow_move(ws)


def _follow_move(ws: Workspace) -> None:
    """MLflow stores absolute artifact paths, so a moved or copied workspace would use the old folder."""
    here = (ws.home / ARTIFACTS).as_uri()
    with closing(sqlite3.connect(local_database(ws), timeout=60)) as database, database:
        places = database.execute(
            "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location LIKE ?",
            [f"file:%/{ARTIFACTS}"],
        )
        for there in {place for (place,) in places} - {here}:
            for table, column in ARTIFACT_COLUMNS:
                database.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", [there, here])


def experiment_id(client: Any, ws: Workspace) -> str:
    name = ws.settings.publish.experiment
    if experiment := client.get_experiment_by_name(name):
        if experiment.lifecycle_stage != "active":
            client.restore_experiment(experiment.experiment_id)
        return str(experiment.experiment_id)
    location = None if server_url() else (ws.home / ARTIFACTS).as_uri()
    # Without this tag the UI opens on traces of language models, not on the runs.
    tags = {"mlflow.experimentKind": "custom_model_development"}
    return str(client.create_experiment(name, location, tags))


def every(search: Callable[..., Any], *arguments: Any, **options: Any) -> Iterator[Any]:
    """The results of one of the client's searches, from all of its pages."""
    token = None
    while True:
        page = search(*arguments, page_token=token, **options)
        yield from page
        if not (token := page.token):
            return
