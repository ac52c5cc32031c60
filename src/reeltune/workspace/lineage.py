"""The few small files that name a workspace's whole state. DVC's cache or remote holds what they name."""

import shutil
from pathlib import Path
from typing import Any

from reeltune.config.params import load_yaml, save_yaml
from reeltune.files import write_json
from reeltune.stamps import STAGES
from reeltune.tables import FORMAT, check_format
from reeltune.workspace.layout import Workspace

ARTIFACT = "lineage"
INDEX = "lineage.json"


def last_recorded(ws: Workspace) -> Path:
    """The workspace's copy of the lineage that it last logged or restored."""
    return ws.state / ARTIFACT


def record(ws: Workspace, last_done: str, folder: Path) -> None:
    """Write the lineage of the stages up to `last_done`; `dvc.lock` still shows later ones as they were."""
    done = STAGES[: STAGES.index(last_done) + 1]
    lock = ws.root / "dvc.lock"
    locked = load_yaml(lock).get("stages", {}) if lock.exists() else {}
    folder.mkdir()
    for file in (ws.params, ws.model_lock, *([ws.metrics] if "validate" in done else [])):
        shutil.copyfile(file, folder / file.name)
    stages = {name: locked[name] for name in done if name in locked}
    save_yaml(folder / "dvc.lock", {"schema": "2.0", "stages": stages})
    write_json(folder / INDEX, {"format": FORMAT, "dataset": ws.dataset.relative_to(ws.root).as_posix()})


def locked_stages(folder: Path) -> dict[str, Any]:
    index = load_yaml(folder / INDEX)
    check_format(index.get("format"), FORMAT, folder / INDEX)
    return dict(load_yaml(folder / "dvc.lock")["stages"])


def dataset_entry(folder: Path) -> dict[str, Any] | None:
    """The dataset's path, hash and size as `dvc.lock` gave them."""
    path = load_yaml(folder / INDEX)["dataset"]
    dependencies = locked_stages(folder).get("ingest", {}).get("deps", [])
    return next((dict(entry) for entry in dependencies if entry["path"] == path), None)


def hashes(folder: Path) -> set[str]:
    stages = locked_stages(folder).values()
    entries = [entry for stage in stages for entry in (*stage.get("deps", []), *stage.get("outs", []))]
    return {entry["md5"] for entry in entries if "md5" in entry}
