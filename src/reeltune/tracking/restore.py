"""Bringing back a past run's clips, latents, settings and model."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from reeltune.config.params import load_yaml, save_yaml, write_params
from reeltune.console import log
from reeltune.errors import UserError
from reeltune.files import link_tree, remove, replacing
from reeltune.stamps import STAGES
from reeltune.tracking.client import connect
from reeltune.tracking.registry import download_lineage, find_run
from reeltune.workspace import dvc, lineage, remote
from reeltune.workspace.code_stamps import follow_installed_code
from reeltune.workspace.git import git
from reeltune.workspace.graph import write_graph
from reeltune.workspace.layout import Workspace
from reeltune.workspace.lock import hold
from reeltune.workspace.reports import report_path

SNAPSHOT = "data/raw"
POINTER = f"{SNAPSHOT}.dvc"


def restore(ws: Workspace, reference: str) -> Any:
    """Make the workspace what it was for a run, and return that run. A refusal changes nothing.

    The clips go to the snapshot and `data.source` is unset: the source is never written to, and the next
    sync must not replace them with what it holds today.
    """
    with hold(ws), tempfile.TemporaryDirectory() as scratch:
        past = Path(scratch)
        with connect(ws) as client:
            run = find_run(client, ws, reference)
            clips = lineage.dataset_entry(past) if download_lineage(client, run, past) else None
        if clips is None:
            raise UserError(f"The run {run.info.run_name} was not made through DVC, so its data is unknown.")
        _refuse_unsaved_work(ws)
        write_params(past / "params.yaml", {"data.source": None})
        stages = _moved_to_snapshot(lineage.locked_stages(past), clips["path"])
        with _undone_on_failure(ws):
            _write_records(ws, past, stages, clips)
            present = _fetch(ws, stages, clips["md5"])
        _check_out(ws, past, present)
        link_tree(past, lineage.last_recorded(ws))
        for stage in STAGES:
            report_path(ws, stage).unlink(missing_ok=True)
    return run


def _refuse_unsaved_work(ws: Workspace) -> None:
    """Work is saved if git's HEAD or the last run or restore has it, and DVC's cache has the contents."""
    last = lineage.last_recorded(ws)
    unsaved = [
        file.name
        for file in (ws.params, ws.model_lock)
        if file.exists() and not (_is_committed(ws, file.name) or _are_equal(file, last / file.name))
    ]
    if (ws.root / POINTER).exists():
        recorded = lineage.dataset_entry(last) if last.exists() else None
        md5 = load_yaml(ws.root / POINTER)["outs"][0].get("md5")
        if not _is_committed(ws, POINTER) and md5 != (recorded or {}).get("md5"):
            unsaved.append(POINTER)
    elif ws.snapshot.exists() and any(ws.snapshot.iterdir()):
        unsaved.append(SNAPSHOT)
    if unsaved := unsaved + _edited_outputs(ws):
        raise UserError(
            f"Restoring would overwrite changes that no run or commit holds: {', '.join(unsaved)}.\n"
            "Keep them (`reeltune run`, or `dvc commit` and `git commit`) or undo them, then restore again."
        )


def _is_committed(ws: Workspace, name: str) -> bool:
    return git(ws.root, "hash-object", name) == git(ws.root, "rev-parse", f"HEAD:./{name}", check=False)


def _are_equal(file: Path, other: Path) -> bool:
    return other.exists() and file.read_bytes() == other.read_bytes()


def _edited_outputs(ws: Workspace) -> list[str]:
    return [
        path
        for target, changes in dvc.status(ws.root).items()
        if target in (*STAGES, POINTER)
        for change in changes
        if isinstance(change, dict)
        for path, state in change.get("changed outs", {}).items()
        if state != "deleted" and (ws.root / path).exists() and path != ws.model_lock.name
    ]


def _moved_to_snapshot(stages: dict[str, Any], dataset: str) -> dict[str, Any]:
    for stage in stages.values():
        for dependency in stage.get("deps", []):
            if dependency["path"] == dataset:
                dependency["path"] = SNAPSHOT
    return stages


@contextmanager
def _undone_on_failure(ws: Workspace) -> Iterator[None]:
    files = [ws.params, ws.model_lock, *(ws.root / name for name in ("dvc.yaml", "dvc.lock", POINTER))]
    before = {file: file.read_bytes() if file.exists() else None for file in files}
    try:
        yield
    except BaseException:
        for file, content in before.items():
            if content is None:
                file.unlink(missing_ok=True)
            else:
                file.write_bytes(content)
        raise


def _write_records(ws: Workspace, past: Path, stages: dict[str, Any], clips: dict[str, Any]) -> None:
    for file in (ws.params, ws.model_lock):
        with replacing(file) as partial:
            shutil.copyfile(past / file.name, partial)
    write_graph(Workspace(ws.root))
    follow_installed_code(ws)
    lock = ws.root / "dvc.lock"
    locked = load_yaml(lock).get("stages", {}) if lock.exists() else {}
    users_own = {name: stage for name, stage in locked.items() if name not in STAGES}
    save_yaml(lock, {"schema": "2.0", "stages": stages | users_own})
    save_yaml(ws.root / POINTER, {"outs": [clips | {"path": ws.snapshot.name}]})


def _fetch(ws: Workspace, stages: dict[str, Any], clips: str) -> list[str]:
    """Get what the cache lacks from the remote. Returns the outputs that the cache then has."""
    cache, in_git = dvc.Cache(ws.root), {ws.model_lock, ws.metrics}
    outputs = {out["path"]: out["md5"] for stage in stages.values() for out in stage.get("outs", [])}
    wanted = {SNAPSHOT: clips} | {path: md5 for path, md5 in outputs.items() if ws.root / path not in in_git}

    def lacking() -> list[str]:
        return [path for path, md5 in wanted.items() if not cache.is_complete(md5)]

    cause = "DVC's cache lacks them and no remote is set"
    if lacking() and remote.default_remote(ws):
        cause = "neither DVC's cache nor the remote has them"
        try:
            remote.transfer(ws, "fetch", "--", *lacking())
        except UserError as error:
            cause = str(error)
    if SNAPSHOT in (missing := lacking()):
        raise UserError(f"That run's clips cannot be restored: {cause}\nRun `dvc push` where it was trained.")
    if missing:
        log.warning("%s could not be restored; `reeltune run` makes them again.", ", ".join(missing))
    return [path for path in wanted if path not in missing]


def _check_out(ws: Workspace, past: Path, present: list[str]) -> None:
    """What the run had not made yet must not stay behind and pass for its result."""
    dvc.call(ws.root, "checkout", "--force", "--", *present)
    if not git(ws.root, "check-ignore", SNAPSHOT, check=False):  # this workspace had no snapshot before
        dvc.call(ws.root, "add", SNAPSHOT)
    for output in (ws.trained_model, ws.history, ws.metrics, ws.validation, ws.videos):
        if output.relative_to(ws.root).as_posix() not in present:
            remove(output)
    if (past / ws.metrics.name).exists():
        ws.metrics.parent.mkdir(exist_ok=True)
        shutil.copyfile(past / ws.metrics.name, ws.metrics)
