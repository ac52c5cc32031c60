"""Starting `dvc repro` for one stage after another. DVC is imported for the next while this one runs."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Self

from reeltune.environment import child_environment
from reeltune.launch import module_command
from reeltune.workspace.dvc import STAGE_LOCK


class StageStarter:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._waiting = self._spawn()

    def start(self, stage: str, *, force: bool, **variables: str) -> subprocess.Popen[bytes]:
        """SIGTERM to the process reaches the stage."""
        process = self._waiting if self._waiting.poll() is None else self._spawn()
        order = {
            "arguments": ["--single-item", stage, *(["--force"] if force else [])],
            "variables": variables,
        }
        assert process.stdin
        with process.stdin as orders:
            orders.write(json.dumps(order).encode())
        self._waiting = self._spawn()
        return process

    def _spawn(self) -> subprocess.Popen[bytes]:
        # bash becomes the command that it runs, where dash would stand in between and take the signal.
        shell = {"SHELL": bash} if (bash := shutil.which("bash")) else {}
        return subprocess.Popen(
            module_command("reeltune.workspace.dvc_repro", STAGE_LOCK),
            cwd=self._root,
            env=child_environment(**shell),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._waiting:
            self._waiting.kill()
