"""A call to make on several ranks. Machines agree through a folder in the workspace, which they share."""

import logging
import math
import os
import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from reeltune.console import log
from reeltune.tables import Record, read_record, write_record
from reeltune.workspace.layout import Workspace

SECONDS_OF_SILENCE = 120  # after which a machine counts as lost; longer than NFS caches a file's times
SHARED_VARIABLES = ("DVC_ROOT", "REELTUNE_STORE")  # they decide where a workspace keeps things


class Call(Record):
    function: str  # module:name
    arguments: list[list[Any]]  # for each rank
    is_collective: bool
    processes: int  # on each machine
    root: Path
    settings: dict[str, Any]
    environment: dict[str, str]
    log_files: list[Path]


class Ending(Record):
    kind: Literal["returned", "refused", "died", "raised"]
    value: Any = None  # the result, or what went wrong


def jobs_folder(ws: Workspace) -> Path:
    return ws.home / ".reeltune/jobs"


def _remove_abandoned(jobs: Path) -> None:
    for folder in jobs.glob("*"):
        with suppress(FileNotFoundError):  # it may end at this moment
            changed = max(path.stat().st_mtime for path in (folder, *folder.iterdir()))
            if time.time() - changed > SECONDS_OF_SILENCE:
                shutil.rmtree(folder)


@dataclass(frozen=True)
class Job:
    folder: Path
    call: Call

    @classmethod
    def post(
        cls, ws: Workspace, work: Callable[..., Any], arguments: list[list[Any]], *, is_collective: bool
    ) -> Self:
        call = Call(
            function=f"{work.__module__}:{work.__qualname__}",
            arguments=arguments,
            is_collective=is_collective,
            processes=ws.settings.train.processes,
            root=ws.root,
            settings=ws.settings.flat(),
            environment={name: os.environ[name] for name in SHARED_VARIABLES if name in os.environ},
            log_files=[Path(h.baseFilename) for h in log.handlers if isinstance(h, logging.FileHandler)],
        )
        _remove_abandoned(jobs_folder(ws))
        job = cls(jobs_folder(ws) / uuid.uuid4().hex[:12], call)
        write_record(job.folder / "call.json", call)
        job.claim(0)
        return job

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(folder, read_record(folder / "call.json", Call))

    @property
    def size(self) -> int:
        return len(self.call.arguments)

    @property
    def nodes(self) -> range:
        return range(math.ceil(self.size / self.call.processes))

    def ranks_on(self, node: int) -> range:
        return range(self.size)[node * self.call.processes : (node + 1) * self.call.processes]

    def claim(self, node: int) -> bool:
        """Take a machine's place in the job, unless another has."""
        try:
            self._pulse(node).touch(exist_ok=False)
        except (FileExistsError, FileNotFoundError):
            return False
        return True

    def show_life(self, node: int) -> None:
        os.utime(self._pulse(node))

    def is_alive(self, node: int) -> bool:
        try:
            return time.time() - self._pulse(node).stat().st_mtime < SECONDS_OF_SILENCE
        except FileNotFoundError:
            return False

    def end(self, rank: int, ending: Ending) -> None:
        write_record(self.folder / f"rank-{rank}.json", ending)

    def ended(self) -> set[int]:
        return {int(path.stem.removeprefix("rank-")) for path in self.folder.glob("rank-*.json")}

    def ending(self, rank: int) -> Ending:
        return read_record(self.folder / f"rank-{rank}.json", Ending)

    def _pulse(self, node: int) -> Path:
        return self.folder / f"node-{node}"
