"""Making a workspace."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reeltune.config.resolve import resolve
from reeltune.console import log
from reeltune.digests import Memo
from reeltune.errors import UserError
from reeltune.families import presets
from reeltune.files import write_text
from reeltune.tables import write_record
from reeltune.workspace import code_stamps, dvc
from reeltune.workspace.git import ensure_identity, git
from reeltune.workspace.layout import Workspace, is_url
from reeltune.workspace.prepare import checked_model, prepare
from reeltune.workspace.snapshot import has_clips

IGNORED = ["/.reeltune/*", "!/.reeltune/stamps/", "/mlflow.db*", "/mlartifacts/", "/dvc_plots/", ".partial-*"]


def create(directory: Path, data: str | Path, overrides: Mapping[str, Any]) -> Workspace:
    """Everything that the user may have got wrong is checked before the first file is written."""
    ws = Workspace(directory)
    source = _checked_source(ws, data)
    _check_place(ws)
    chosen = {key: anchored(key, value, ws.root) for key, value in overrides.items()}
    settings = resolve({}, {**chosen, "data.source": source}, ws.root)
    with Memo() as memo:
        model = checked_model(ws, settings, memo)

    ws.root.mkdir(parents=True, exist_ok=True)
    is_new_repository = not (ws.root / ".git").exists()
    git(ws.root, "init", "--quiet")
    if ensure_identity(ws.root):
        log.info(
            "git has no identity here, so this workspace commits as `reeltune`; see `git config user.name`."
        )
    _set_up_dvc(ws.root)
    ws.save_settings(settings)
    write_record(ws.model_lock, model)
    prepare(ws, {})
    if is_new_repository:
        _commit(ws)
    return ws


def anchored(key: str, value: Any, root: Path) -> Any:
    """A path typed relative to the current folder, as `params.yaml` must hold it."""
    is_path = key in ("model.name", "data.source", "train.init_from") or key.startswith("model.components.")
    if not is_path or not isinstance(value, str) or value in presets():
        return value
    path = Path(value).expanduser()
    return _from_workspace(Path(os.path.abspath(path)), root) if path.exists() else value  # noqa: PTH100


def _from_workspace(path: Path, root: Path) -> str:
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else str(path)


def _checked_source(ws: Workspace, location: str | Path) -> str:
    """The dataset's place, as `data.source` holds it."""
    if is_url(location):
        if not has_clips(location):
            raise UserError(f"--data: {location} holds no videos or images. Check the bucket and prefix.")
        return str(location)
    data = Path(location).expanduser().resolve()
    if not data.is_dir():
        raise UserError(f"--data: {data} is not a folder. Give the folder that holds your clips.")
    if not has_clips(data):
        raise UserError(f"--data: {data} holds no videos or images. Give the folder that holds your clips.")
    if ws.root.is_relative_to(data):
        raise UserError(
            f"{ws.root} is inside the dataset, which reeltune never writes to. Choose another place."
        )
    if any(path.is_relative_to(data) for path in (ws.clips, ws.manifest, ws.metrics)):
        raise UserError(
            f"--data: reeltune writes its own files to {data}. Rename that folder, say to `clips`."
        )
    return _from_workspace(data, ws.root)


def _check_place(ws: Workspace) -> None:
    if ws.root.exists() and not ws.root.is_dir():
        raise UserError(f"{ws.root} is a file. Give a folder for the workspace.")
    if ws.params.exists():
        raise UserError(f"{ws.params} already exists. Use `reeltune run` there, or choose another folder.")


def _set_up_dvc(root: Path) -> None:
    if not (root / ".dvc").exists():
        dvc.call(root, "init", "--quiet")
    with dvc.edit_config(root, "repo") as config:
        config["core"].update(analytics=False, check_update=False)
        # DVC reads a relative path from the current folder, and stores it relative to its config.
        config["remote"][code_stamps.REMOTE] = {"url": os.path.relpath(root / code_stamps.COPIES)}
    ignore = root / ".gitignore"
    lines = ignore.read_text().splitlines() if ignore.exists() else []
    write_text(ignore, "\n".join([*lines, *(line for line in IGNORED if line not in lines)]) + "\n")


def _commit(ws: Workspace) -> None:
    """Only reeltune's own files: the folder may hold others, such as a model."""
    dataset_record = ws.dataset.with_name(f"{ws.dataset.name}.dvc")
    own = [".dvc", ".dvcignore", ".gitignore", "dvc.yaml", code_stamps.COPIES, ws.params, ws.model_lock]
    git(ws.root, "add", "--", *map(str, [*own, dataset_record, ws.dataset.parent / ".gitignore"]))
    git(ws.root, "-c", "commit.gpgsign=false", "commit", "--quiet", "--message", "Create the workspace")
