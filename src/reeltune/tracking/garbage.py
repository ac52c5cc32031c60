"""Finding what no workspace and no registered model needs."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from reeltune.console import log
from reeltune.data.records import Sample
from reeltune.errors import UserError
from reeltune.files import remove
from reeltune.store.keys import latent_keys, text_keys
from reeltune.tables import read_table
from reeltune.tracking.client import connect, every
from reeltune.tracking.registry import WEIGHTS, download_lineage
from reeltune.tracking.runs import FINGERPRINT
from reeltune.training.model_record import ModelRecord
from reeltune.workspace import dvc, lineage, sharing
from reeltune.workspace.layout import Workspace
from reeltune.workspace.lock import hold


@dataclass
class Needs:
    hashes: set[str] = field(default_factory=set)  # in DVC's cache
    keys: set[str] = field(default_factory=set)  # of store entries
    folders: set[str] = field(default_factory=set)  # names of trainings and downloaded models


@dataclass(frozen=True)
class Heap:
    kind: str
    paths: list[Path]

    @property
    def size(self) -> int:
        """Bytes that deleting it would free. A file with another link to it frees none."""
        files = (file for path in self.paths for file in (path, *path.rglob("*")) if file.is_file())
        return sum(stat.st_size for file in files if (stat := file.stat()).st_nlink == 1)

    def delete(self) -> None:
        for path in self.paths:
            remove(path)


@contextmanager
def find_garbage(ws: Workspace) -> Iterator[list[Heap]]:
    """No run can start in any workspace that uses the store until the block ends."""
    with ExitStack() as locks:
        locks.enter_context(hold(ws))
        needs = [_needs(ws)]
        can_see_all = True
        for note, root in sharing.other_users(ws).items():
            if (root / "params.yaml").exists():
                locks.enter_context(hold(other := Workspace(root)))
                needs.append(_needs(other))
            else:
                log.warning(
                    "The store is left alone: %s uses it too, and is not here. If it is gone for good, "
                    "delete %s.",
                    *(root, note),
                )
                can_see_all = False
        yield [*(_in_store(ws, needs, locks) if can_see_all else []), *_in_dvc_cache(ws, needs[0])]


def _needs(ws: Workspace) -> Needs:
    needs = Needs(hashes=set(dvc.locked_hashes(ws.root).values()))
    _add_work_in_hand(needs, ws)
    if lineage.last_recorded(ws).exists():
        needs.hashes |= lineage.hashes(lineage.last_recorded(ws))
    with connect(ws) as client:
        registered = {v.run_id for v in every(client.search_model_versions) if WEIGHTS in v.tags}
        for run in map(client.get_run, registered):
            needs.folders.add(run.data.tags[FINGERPRINT])
            with tempfile.TemporaryDirectory() as folder:
                if download_lineage(client, run, Path(folder)):
                    needs.hashes |= lineage.hashes(Path(folder))
    cache = dvc.Cache(ws.root)
    for listing in [*map(cache.listing, needs.hashes)]:
        needs.hashes.update(listing.values())
        needs.keys.update(Path(name).stem for name in listing)
    return needs


def _add_work_in_hand(needs: Needs, ws: Workspace) -> None:
    """What the tables call for, which includes an encoding or a training that was interrupted."""
    for folder in (ws.latents, ws.captions, ws.prompts):
        needs.keys.update(path.stem for path in folder.glob("*"))
    if start := ws.settings.train.init_from:  # it may be an earlier training's checkpoint
        needs.folders.update(Path(start).parts)
    with suppress(UserError):  # the pipeline has not come this far
        needs.keys.update(map(latent_keys(ws.model, ws.settings.latents), read_table(ws.samples, Sample)))
    with suppress(UserError):
        needs.keys.update(map(text_keys(ws.model), {text for row in ws.examples() for text in row.captions}))
        needs.folders.add(ModelRecord.of(ws).fingerprint)
    with suppress(UserError):
        needs.folders.add(ModelRecord.read(ws.trained_model).fingerprint)


def _in_store(ws: Workspace, needs: list[Needs], locks: ExitStack) -> Iterator[Heap]:
    keys = {key for each in needs for key in each.keys}
    for kind, shelf in {"latents": ws.latent_shelf, "text features": ws.text_shelf}.items():
        yield Heap(kind, [path for path in shelf.folder.glob("*/*") if path.stem not in keys])
    folders, trainings = {name for each in needs for name in each.folders}, []
    for folder in (ws.store / "runs").glob("*"):
        if folder.is_dir() and folder.name not in folders:
            with suppress(Timeout):  # it is being trained
                locks.enter_context(FileLock(folder.with_suffix(".lock"), timeout=0))
                trainings.append(folder)
    yield Heap("unregistered trainings", trainings)
    yield Heap("downloaded models", [path for path in ws.store.glob("models/*") if path.name not in folders])


def _in_dvc_cache(ws: Workspace, needs: Needs) -> Iterator[Heap]:
    cache = dvc.Cache(ws.root)
    if not cache.folder.resolve().is_relative_to(ws.root):
        log.warning("DVC's cache is left alone: it is outside the workspace, so others may use it.")
    elif any(ws.root.glob(".dvc/tmp/exps/**/dvc.yaml")):
        log.warning("DVC's cache is left alone: an experiment is running in .dvc/tmp/exps.")
    else:
        used = needs.hashes | dvc.hashes_in_history(ws.root)
        files = cache.folder.glob("??/*")
        yield Heap(
            "files in DVC's cache", [file for file in files if file.parent.name + file.name not in used]
        )
