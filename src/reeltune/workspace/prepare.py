"""Bringing a workspace up to date with its settings, its model and its source, before any long work."""

from collections.abc import Mapping
from typing import Any

from reeltune.config.settings import Settings
from reeltune.data.plan import check_buckets
from reeltune.digests import Memo
from reeltune.models.assemble import pin_model
from reeltune.models.pin import PinnedModel
from reeltune.tables import write_record
from reeltune.workspace import dvc
from reeltune.workspace.code_stamps import follow_installed_code
from reeltune.workspace.git import git
from reeltune.workspace.graph import write_graph
from reeltune.workspace.layout import Workspace
from reeltune.workspace.snapshot import update_snapshot


def checked_model(ws: Workspace, settings: Settings, memo: Memo) -> PinnedModel:
    """Pin the model, and refuse settings that do not suit it."""
    model = pin_model(settings.model, ws.home, memo, ws.model if ws.model_lock.exists() else None)
    check_buckets(settings.data, model.geometry)
    if settings.decode.size:
        model.geometry.check(settings.decode.size, "decode.size")
    return model


def prepare(ws: Workspace, overrides: Mapping[str, Any]) -> set[str]:
    """Apply overrides and take in changes. Returns the stages that DVC finds out of date."""
    take_in(ws, overrides)
    return tell_dvc(ws)


def take_in(ws: Workspace, overrides: Mapping[str, Any]) -> bool:
    """Bring the workspace's own files up to date. Returns whether the snapshot changed."""
    ws.settings = settings = ws.with_overrides(overrides)
    with Memo(ws.memo) as memo:
        model = checked_model(ws, settings, memo)
    has_changed = update_snapshot(ws)
    ws.save_settings(settings)
    write_record(ws.model_lock, model)
    write_graph(ws)
    follow_installed_code(ws)
    return has_changed


def tell_dvc(ws: Workspace) -> set[str]:
    """Have DVC track the dataset as it now is. Returns the stages that it finds out of date."""
    dataset = ws.dataset.relative_to(ws.root).as_posix()
    stale = set(dvc.status(ws.root))
    is_tracked = (ws.root / f"{dataset}.dvc").exists()
    if f"{dataset}.dvc" in stale or not (is_tracked or git(ws.root, "ls-files", "--", dataset)):
        dvc.call(ws.root, "add", "--", dataset)
    return stale
