"""What a run says about its origin: settings, code, base model, data and the flow run that made it."""

import json
import os
from importlib.metadata import version

from mlflow.entities import Dataset, DatasetInput, InputTag

from reeltune.digests import digest
from reeltune.files import replacing
from reeltune.stamps import STAGES, stamp
from reeltune.tracking import FLOW_RUN_ID, FLOW_RUN_URL
from reeltune.tracking.runs import CONTENT, Run
from reeltune.training.model_record import ModelRecord
from reeltune.workspace import dvc, lineage
from reeltune.workspace.git import git
from reeltune.workspace.layout import Workspace

NOTE = "mlflow.note.content"


def describe(run: Run, ws: Workspace, record: ModelRecord, last_done: str) -> None:
    """Record the workspace as it stands after the stage `last_done`."""
    run.log_settings()
    latents = digest(sorted({example.key for example in ws.examples("train")}))
    run.log_params({"data_digest": record.data_digest, "latent_digest": latents})
    first_seen = {key: value for key, value in _origin(ws, record).items() if key not in run.tags}
    run.set_tags(first_seen | _flow_link(run))
    _log_inputs(run, ws)
    if last_done == "decode" or CONTENT + lineage.ARTIFACT not in run.tags:
        with replacing(lineage.last_recorded(ws)) as folder:
            lineage.record(ws, last_done, folder)
            run.log_path(folder, lineage.ARTIFACT)


def _origin(ws: Workspace, record: ModelRecord) -> dict[str, str]:
    parts = record.base.components.values()
    revisions = sorted({f"{part.location}@{part.revision}" for part in parts if part.revision})
    tags = {
        "mlflow.source.name": "reeltune",
        "mlflow.source.git.commit": git(ws.root, "rev-parse", "HEAD", check=False),
        "reeltune.version": version("reeltune"),
        "reeltune.stamps": " ".join(f"{stage}={stamp(stage)}" for stage in STAGES),
        "reeltune.base_digest": record.base.digest,
        "reeltune.base_revision": ", ".join(revisions),
    }
    return {key: value for key, value in tags.items() if value}


def _flow_link(run: Run) -> dict[str, str]:
    if not (flow_run := os.environ.get(FLOW_RUN_ID)):
        return {}
    tags, opening = {"prefect.flow_run_id": flow_run}, "[Prefect flow run]"
    if (url := os.environ.get(FLOW_RUN_URL)) and run.tags.get(NOTE, opening).startswith(opening):
        tags[NOTE] = "\n".join([f"{opening}({url})", *run.tags.get(NOTE, "").split("\n")[1:]])
    return tags


def _log_inputs(run: Run, ws: Workspace) -> None:
    """DVC's hashes as MLflow datasets, so that the UI can list the runs that used one."""
    hashes = dvc.locked_hashes(ws.root)
    folders = {"clips": ws.dataset, "latents": ws.latents}
    paths = {name: folder.relative_to(ws.root).as_posix() for name, folder in folders.items()}
    context = [InputTag("mlflow.data.context", "training")]
    inputs = [
        DatasetInput(Dataset(name, hashes[path], "local", json.dumps({"uri": path})), context)
        for name, path in paths.items()
        if path in hashes
    ]
    if inputs:
        run.client.log_inputs(run.id, inputs)
