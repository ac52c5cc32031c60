"""The workspace's copy of the dataset."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from reeltune.console import log, track
from reeltune.data.layouts import dataset_files, is_media
from reeltune.digests import Memo
from reeltune.errors import UserError
from reeltune.files import PARTIAL, replacing
from reeltune.workspace.bucket_source import BucketSource
from reeltune.workspace.layout import Workspace, is_url


@dataclass(frozen=True)
class FolderSource:
    folder: Path

    def __str__(self) -> str:
        return str(self.folder)

    def names(self) -> list[str]:
        return list(dataset_files(self.folder)) if self.folder.is_dir() else []

    def sha256(self, name: str, memo: Memo) -> str:
        return memo.sha256(self.folder / name)

    def copy(self, name: str, target: Path, memo: Memo) -> None:
        shutil.copyfile(self.folder / name, target)


def has_clips(place: Path | str) -> bool:
    """`place` is a folder or a bucket's address."""
    source = BucketSource(str(place)) if is_url(place) else FolderSource(Path(place))
    return any(map(is_media, source.names()))


def update_snapshot(ws: Workspace) -> bool:
    """Copy in what changed at the source, and say if anything did. A missing or empty one changes nothing."""
    location = ws.settings.data.source
    source: BucketSource | FolderSource | None = None
    if location and is_url(location):
        source = BucketSource(location)
    elif ws.source and ws.source != ws.dataset:
        source = FolderSource(ws.source)
    if source and any(map(is_media, names := source.names())):
        with Memo(ws.memo) as memo:
            return _mirror(source, names, ws.snapshot, memo)
    problem = "does not exist" if ws.source and not ws.source.exists() else "holds no clips"
    where = f"{source or ws.dataset} {problem}"
    if not has_clips(ws.dataset):
        raise UserError(
            f"data.source: {where}, and the workspace has no copy of it. "
            "Set data.source to your clips, or run `dvc pull` in a clone."
        )
    if source:
        log.warning("data.source: %s, so the snapshot in data/raw is used as it is.", where)
    return False


def _mirror(source: BucketSource | FolderSource, names: list[str], snapshot: Path, memo: Memo) -> bool:
    present = set(FolderSource(snapshot).names())
    gone = present - set(names)
    for path in [*(snapshot / name for name in gone), *snapshot.rglob(f"{PARTIAL}*")]:
        path.unlink(missing_ok=True)
    copied = 0
    for name in track(names, "Syncing", len(names)):
        if name not in present or source.sha256(name, memo) != memo.sha256(snapshot / name):
            with replacing(snapshot / name) as partial:
                source.copy(name, partial, memo)
            copied += 1
    if copied or gone:
        log.info("sync: copied %d files, removed %d", copied, len(gone))
    return bool(copied or gone)
