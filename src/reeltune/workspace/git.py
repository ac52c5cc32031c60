"""Calling git."""

import shutil
import subprocess
from pathlib import Path

from reeltune.errors import UserError


def git(root: Path, *arguments: str, check: bool = True) -> str:
    """Git's output; empty if it fails and `check` is off."""
    if not shutil.which("git"):
        raise UserError("git is not installed, and DVC needs it. Install git and try again.")
    result = subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True, check=False)
    if result.returncode and check:
        raise UserError(f"`git {arguments[0]}` failed in {root}:\n{result.stderr.strip()}")
    return "" if result.returncode else result.stdout.strip()


def ensure_identity(root: Path) -> bool:
    """`dvc exp run` commits, so a machine without an identity gets one for this repository alone."""
    stand_ins = {"user.name": "reeltune", "user.email": "reeltune@localhost"}
    missing = {key: value for key, value in stand_ins.items() if not git(root, "config", key, check=False)}
    for key, value in missing.items():
        git(root, "config", key, value)
    return bool(missing)
