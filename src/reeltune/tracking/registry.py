"""Registered model versions and their aliases."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from reeltune.digests import Memo
from reeltune.errors import UserError
from reeltune.files import replacing
from reeltune.tracking.client import connect, every
from reeltune.tracking.runs import FINGERPRINT, Run, content_digest
from reeltune.workspace import lineage
from reeltune.workspace.layout import Workspace

CHAMPION = "champion"
MODEL_VERSION = "reeltune.model_version"  # tag of a run
WEIGHTS = "reeltune.weights"  # tag: the digest of a run's first weights, or of a version's


def register(run: Run, ws: Workspace) -> Any:
    """Upload and register the workspace's model, once for each set of weights. Returns its version."""
    client, name = run.client, ws.settings.publish.model_name
    with Memo(ws.memo) as memo:
        weights = content_digest(ws.trained_model, memo, "*.safetensors")
    # On other hardware the same training gives other weights, which must not replace a registered version's.
    folder = "model" if run.tags.get(WEIGHTS, weights) == weights else f"model-{weights[:8]}"
    run.set_tags({WEIGHTS: run.tags.get(WEIGHTS, weights)})
    for version in every(client.search_model_versions, f"run_id = '{run.id}'"):
        if (version.name, version.tags.get(WEIGHTS)) == (name, weights):
            return version
    run.log_path(ws.trained_model, folder)
    if aliases(client, name) is None:
        client.create_registered_model(name)
    return client.create_model_version(name, f"{run.artifact_uri}/{folder}", run.id, tags={WEIGHTS: weights})


def aliases(client: Any, name: str) -> dict[str, str] | None:
    """Version numbers by alias; None if there is no such model."""
    try:
        return {alias: str(number) for alias, number in client.get_registered_model(name).aliases.items()}
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


def versions(client: Any, name: str) -> list[Any]:
    quoted = f'"{name}"' if "'" in name else f"'{name}'"
    return sorted(every(client.search_model_versions, f"name = {quoted}"), key=lambda v: int(v.version))


def find_version(client: Any, name: str, reference: str) -> Any | None:
    """The version that a number (`3` or `v3`) or an alias names."""
    number = (aliases(client, name) or {}).get(reference, reference.removeprefix("v"))
    return next((version for version in versions(client, name) if str(version.version) == number), None)


def require_version(client: Any, name: str, reference: str) -> Any:
    if version := find_version(client, name, reference):
        return version
    known = [*(aliases(client, name) or {}), *(str(v.version) for v in versions(client, name)[-10:])]
    remedy = f"Use one of: {', '.join(known)}." if known else "`reeltune run` registers the first."
    raise UserError(f"The registered model {name} has no version or alias {reference}. {remedy}")


def promote(ws: Workspace, reference: str) -> tuple[str, str | None]:
    """Make a version the champion without asking the gate. Returns its number and the former champion's."""
    name = ws.settings.publish.model_name
    with connect(ws) as client:
        number = str(require_version(client, name, reference).version)
        former = (aliases(client, name) or {}).get(CHAMPION)
        client.set_registered_model_alias(name, CHAMPION, number)
    return number, former


def find_run(client: Any, ws: Workspace, reference: str) -> Any:
    """The run with this id, start of an id or name, or the run behind a version or alias."""
    if version := find_version(client, ws.settings.publish.model_name, reference):
        return client.get_run(version.run_id)
    found = [
        run
        for run in trainings(client, ws)
        if reference == run.info.run_name or (len(reference) >= 6 and run.info.run_id.startswith(reference))
    ]
    if not found and re.fullmatch("[0-9a-f]{32}", reference):  # in another experiment, perhaps
        with suppress(MlflowException):
            return client.get_run(reference)
    if len(found) != 1:
        raise UserError(
            f"{reference} names {len(found) or 'no'} runs. Give a run's id or name, or a model's version or "
            "alias; `reeltune compare` lists the latest."
        )
    return found[0]


def trainings(client: Any, ws: Workspace) -> Iterator[Any]:
    """The experiment's training runs, newest first."""
    if experiment := client.get_experiment_by_name(ws.settings.publish.experiment):
        yield from every(client.search_runs, [experiment.experiment_id], f"tags.`{FINGERPRINT}` LIKE '%'")


def download_lineage(client: Any, run: Any, folder: Path) -> bool:
    """Whether the run has a lineage, which is then in `folder`."""
    download(client, f"{run.info.artifact_uri}/{lineage.ARTIFACT}", folder)
    return (folder / lineage.INDEX).exists()


def fetch_model(ws: Workspace, reference: str) -> Path:
    """A local folder with the registered version that a number or an alias names."""
    with connect(ws) as client:
        return download_model(client, ws, require_version(client, ws.settings.publish.model_name, reference))


def download_model(client: Any, ws: Workspace, version: Any) -> Path:
    weights: str = version.tags.get(WEIGHTS, "")
    if not weights.isalnum():
        raise UserError(f"{version.name} version {version.version} was not registered by reeltune.")
    folder = ws.store / "models" / weights
    if not folder.exists():
        with replacing(folder) as partial, Memo() as memo:
            download(client, version.source, partial)
            if content_digest(partial, memo, "*.safetensors") != weights:
                raise UserError(
                    f"The files of {version.name} version {version.version} in {version.source} are missing "
                    "or not the ones that were registered. Put them back, or use another version."
                )
    return folder


def download(client: Any, uri: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    artifacts = get_artifact_repository(uri, tracking_uri=client.tracking_uri)
    if artifacts.list_artifacts():
        artifacts.download_artifacts("", str(folder))
