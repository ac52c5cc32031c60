"""The workspace's copy of the dataset."""

import shutil
from pathlib import Path

from reeltune.console import log, track
from reeltune.data.layouts import dataset_files, is_media
from reeltune.digests import Memo
from reeltune.errors import UserError
from reeltune.files import PARTIAL, replacing
from reeltune.workspace.layout import Workspace


def has_clips(folder: Path | None) -> bool:
    return folder is not None and any(map(is_media, dataset_files(folder)))


def update_snapshot(ws: Workspace) -> None:
    """Copy in what changed at the source. A missing or empty source leaves the snapshot as it is."""
    source = ws.source
    if source and has_clips(source):
        if ws.dataset == ws.snapshot != source:
            with Memo(ws.memo) as memo:
                _mirror(source, ws.snapshot, memo)
        return
    problem = "holds no clips" if source and source.exists() else "does not exist"
    if not has_clips(ws.dataset):
        raise UserError(
            f"data.source: {source or 'the folder'} {problem}, and the workspace has no copy of it. "
            "Set data.source to your clips, or run `dvc pull` in a clone."
        )
    if source:
        log.warning("data.source: %s %s, so the snapshot in data/raw is used as it is.", source, problem)


def _mirror(source: Path, snapshot: Path, memo: Memo) -> None:
    wanted, present = set(dataset_files(source)), set(dataset_files(snapshot))
    copied = 0
    for name in track(sorted(wanted), "Syncing", len(wanted)):
        if name not in present or memo.sha256(source / name) != memo.sha256(snapshot / name):
            with replacing(snapshot / name) as partial:
                shutil.copyfile(source / name, partial)
            copied += 1
    for path in [*(snapshot / name for name in present - wanted), *snapshot.rglob(f"{PARTIAL}*")]:
        path.unlink()
    if copied or present - wanted:
        log.info("sync: copied %d files, removed %d", copied, len(present - wanted))
