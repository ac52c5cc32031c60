"""Trainings in the store: their checkpoints and results, sealed so that damage shows. Imports no torch."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from reeltune.config.train import TrainSettings
from reeltune.console import log
from reeltune.digests import file_sha256
from reeltune.errors import UserError
from reeltune.files import PARTIAL, remove, replacing
from reeltune.tables import Record, read_record, write_record
from reeltune.training.fingerprint import lineage
from reeltune.training.model_record import ModelRecord
from reeltune.training.schedule import rates_agree
from reeltune.workspace.layout import Workspace

CHECKPOINTS = "checkpoints/step-" + "[0-9]" * 7  # a copy under another name is the user's
CHECKPOINT_SEAL, RESULT_SEAL = "checkpoint.json", "result.json"


class Seal(Record):
    lineage: str
    length: int  # the `train.steps` of the run that wrote it
    files: dict[str, str]  # path to SHA-256


@dataclass(frozen=True)
class RunFolder:
    path: Path
    lineage: str
    recipe: TrainSettings

    @classmethod
    def of(cls, ws: Workspace, record: ModelRecord) -> Self:
        kin = lineage(ws.settings, ws.model, ws.examples(), initial=record.train.init_from)
        return cls(ws.store / "runs" / record.fingerprint, kin, ws.settings.train)

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def history(self) -> Path:
        return self.path / "history.json"

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoints/step-{step:07}"

    def samples(self, step: int) -> Path:
        return self.path / f"samples/step-{step:07}"

    @contextmanager
    def held(self) -> Iterator[None]:
        """Workspaces that share a store take turns at one training, and the second finds it done."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path.with_suffix(".lock"))
        try:
            lock.acquire(timeout=0)
        except Timeout:
            log.info("Waiting for another process that is doing this very training in %s.", self.path)
            lock.acquire()
        try:
            for folder in (self.path, self.path / "checkpoints", self.path / "samples"):
                for leftover in folder.glob(f"{PARTIAL}*"):
                    remove(leftover)
            yield
        finally:
            lock.release()

    def is_finished(self) -> bool:
        return _is_intact(self.path / RESULT_SEAL)

    def seal_result(self) -> None:
        self._seal(self.path / RESULT_SEAL, [self.history, *self.model.rglob("*")])

    @contextmanager
    def new_checkpoint(self, step: int) -> Iterator[Path]:
        """Yield a folder to fill. Older checkpoints go only once this one is safely on the disk."""
        with replacing(self.checkpoint(step)) as partial:
            partial.mkdir()
            yield partial
            self._seal(partial / CHECKPOINT_SEAL, partial.rglob("*"))
        for old in sorted(self.path.glob(CHECKPOINTS))[: -self.recipe.keep_checkpoints]:
            (old / CHECKPOINT_SEAL).unlink(missing_ok=True)
            shutil.rmtree(old)

    def resume_point(self) -> Path | None:
        """The furthest intact checkpoint on this run's way: its own, or one of a run of another length."""
        candidates = [folder for folder in self.path.parent.glob(f"*/{CHECKPOINTS}") if self._fits(folder)]
        for folder in sorted(candidates, key=lambda f: (f.name, f.is_relative_to(self.path)), reverse=True):
            if _is_intact(folder / CHECKPOINT_SEAL):
                return folder
            log.warning("The checkpoint %s is damaged, so training goes back further.", folder)
            if folder.is_relative_to(self.path):
                shutil.rmtree(folder)
        return None

    def _fits(self, folder: Path) -> bool:
        if folder.is_relative_to(self.path):
            return True
        step = int(folder.name.removeprefix("step-"))
        with suppress(UserError):  # a newer reeltune may share the store
            if (seal := _read_seal(folder / CHECKPOINT_SEAL)) and seal.lineage == self.lineage:
                return step <= self.recipe.steps and rates_agree(step, seal.length, self.recipe)
        return False

    def _seal(self, path: Path, contents: Iterable[Path]) -> None:
        files = sorted(filter(Path.is_file, contents))
        checksums = {file.relative_to(path.parent).as_posix(): file_sha256(file) for file in files}
        write_record(path, Seal(lineage=self.lineage, length=self.recipe.steps, files=checksums))
        for file in (*files, path):  # a pre-empted machine loses its page cache
            with file.open("rb") as opened:
                os.fsync(opened.fileno())


def _read_seal(path: Path) -> Seal | None:
    with suppress(ValueError):
        return read_record(path, Seal) if path.is_file() else None
    return None


def _is_intact(seal_path: Path) -> bool:
    if not (seal := _read_seal(seal_path)):
        return False
    files = {seal_path.parent / name: checksum for name, checksum in seal.files.items()}
    return all(file.is_file() and file_sha256(file) == checksum for file, checksum in files.items())
