"""Calling DVC. Whatever changes the workspace runs as a process, because DVC's locks are per process."""

import json
import logging
import os
import re
import subprocess
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from reeltune.config.params import load_yaml
from reeltune.console import log
from reeltune.environment import child_environment
from reeltune.errors import UserError
from reeltune.launch import module_command

STAGE_LOCK = ".reeltune/stage.lock"  # held for as long as a flow's stage runs


def call(root: Path, *arguments: str) -> str:
    _recover(root)
    command = module_command("dvc", *arguments)
    result = subprocess.run(
        command, cwd=root, env=child_environment(), capture_output=True, text=True, check=False
    )
    if result.returncode:
        raise UserError(f"`dvc {' '.join(arguments)}` failed in {root}:\n{result.stderr.strip()}")
    return result.stdout


def _recover(root: Path) -> None:
    """Get past what a killed run leaves: a stage that is still saving, and locks that name dead processes."""
    if "DVC_STAGE" in os.environ:
        return
    if (root / STAGE_LOCK).exists():
        try:
            with FileLock(root / STAGE_LOCK, timeout=0):
                pass
        except Timeout:
            log.info("A stage of an interrupted run is still saving its work; waiting for it.")
            with FileLock(root / STAGE_LOCK):
                pass
    # DVC takes a zombie, or a stranger with a recycled id, for the holder, and fails on a half-written file.
    locks = root / ".dvc/tmp/rwlock"
    if locks.exists():
        text = locks.read_text()
        holders = {int(pid) for pid in re.findall(r'"pid": (\d+)', text)}
        if (holders or not text.endswith("}")) and not any(map(_is_dvc, holders)):
            locks.unlink(missing_ok=True)


def _is_dvc(pid: int) -> bool:
    import psutil

    try:
        return any("dvc" in word for word in psutil.Process(pid).cmdline())
    except psutil.Error as error:
        return isinstance(error, psutil.AccessDenied)


def status(root: Path) -> dict[str, Any]:
    """What is out of date, by stage or `.dvc` file."""
    return dict(json.loads(call(root, "status", "--json")))


def edit_config(root: Path, level: str) -> AbstractContextManager[Any]:
    from dvc.config import Config

    editing: AbstractContextManager[Any] = Config(str(root / ".dvc")).edit(level)
    return editing


def locked_hashes(root: Path) -> dict[str, str]:
    """The MD5 of each dependency and output as `dvc.lock` last recorded it, by path."""
    lock = root / "dvc.lock"
    stages = load_yaml(lock).get("stages", {}).values() if lock.exists() else []
    records = [record for kind in ("deps", "outs") for stage in stages for record in stage.get(kind, [])]
    return {record["path"]: record["md5"] for record in records if "md5" in record}


def cached_files(root: Path, *outputs: Path) -> dict[str, Path]:
    """The files of the last recorded version of outputs, by name, as paths into DVC's cache.

    DVC deletes outputs before it runs their stage, so this is where pulled work is found.
    """
    locked = locked_hashes(root)
    hashes = {out.name: md5 for out in outputs if (md5 := locked.get(out.relative_to(root).as_posix()))}
    if not hashes:
        return {}
    cache, files = Cache(root), dict[str, str]()
    for name, md5 in hashes.items():
        files |= cache.listing(md5) if md5.endswith(".dir") else {name: md5}
    return {name: cache.path(md5) for name, md5 in files.items()}


def hashes_in_history(root: Path) -> set[str]:
    """What the workspace, any git commit or any DVC experiment refers to."""
    from dvc.repo import Repo

    logging.getLogger("dvc.output").setLevel(logging.ERROR)  # it warns of each output that is not made yet
    with Repo(str(root)) as repo:
        used = repo.used_objs(all_commits=True, all_experiments=True, force=True)
        return {found.value for hashes in used.values() for found in hashes}


class Cache:
    """DVC's cache of a workspace, read by hash."""

    def __init__(self, root: Path) -> None:
        from dvc.repo import Repo

        with Repo(str(root)) as repo:
            self.folder = Path(repo.cache.local.path)

    def path(self, md5: str) -> Path:
        return self.folder / md5[:2] / md5[2:]

    def listing(self, md5: str) -> dict[str, str]:
        """A folder's hashes by file name; empty if `md5` is a file's, or is not in the cache."""
        if not md5.endswith(".dir") or not self.path(md5).is_file():
            return {}
        return {file["relpath"]: file["md5"] for file in json.loads(self.path(md5).read_bytes())}

    def is_complete(self, md5: str) -> bool:
        return all(self.path(part).is_file() for part in (md5, *self.listing(md5).values()))
