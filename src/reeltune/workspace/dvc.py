"""Calling DVC. Whatever changes the workspace runs as a process, because DVC's locks are per process."""

import json
import subprocess
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from reeltune.config.params import load_yaml
from reeltune.environment import child_environment
from reeltune.errors import UserError

COMMAND = [sys.executable, "-m", "dvc"]


def call(root: Path, *arguments: str) -> str:
    result = subprocess.run(
        [*COMMAND, *arguments], cwd=root, env=child_environment(), capture_output=True, text=True, check=False
    )
    if result.returncode:
        raise UserError(f"`dvc {' '.join(arguments)}` failed in {root}:\n{result.stderr.strip()}")
    return result.stdout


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
    """The files of the last recorded version of folder outputs, by name, as paths into DVC's cache.

    DVC deletes outputs before it runs their stage, so this is where pulled work is found.
    """
    locked = locked_hashes(root)
    listings = [md5 for output in outputs if (md5 := locked.get(output.relative_to(root).as_posix()))]
    if not listings:
        return {}
    from dvc.repo import Repo

    with Repo(str(root)) as repo:
        locate = repo.cache.local.oid_to_path
        paths = [path for md5 in listings if (path := Path(locate(md5))).is_file()]
        files = [file for path in paths for file in json.loads(path.read_bytes())]
        return {file["relpath"]: Path(locate(file["md5"])) for file in files}
