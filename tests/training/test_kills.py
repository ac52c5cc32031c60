"""`kill -9` at seeded moments, and then `reeltune run`, ends with an uninterrupted run's bytes.

KILLS=24 tries three in every stage. One workspace takes a kill in each stage in turn, so its work is shared.
"""

import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from reeltune.environment import child_environment
from reeltune.flows.server import local_server
from reeltune.processes import LOOPBACK, free_port
from reeltune.stamps import STAGES
from reeltune.workspace.layout import Workspace
from reeltune.workspace.reports import log_path
from tests.support.folders import files_in
from tests.support.workspaces import bare_workspace, command, real_workspace, run_here, write_clips
from tests.training.support import wait_for

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("KILLS", "3"))
COSTLIEST_FIRST = ["train", "latents", "embeddings", "validate", "decode", "publish", "bucket", "ingest"]
SETTINGS = {
    "train.steps": 24,
    "train.checkpoint_every": 4,
    "train.keep_checkpoints": 6,
    "train.validate_every": 8,
    "train.schedule": "cosine",
    "train.ema_decay": 0.9,
}


def files_made(ws):
    """How far a run has got, by a measure that does not depend on the machine's speed."""
    folders = (ws.store, ws.root / "cache", ws.root / "outputs", ws.root / "mlartifacts")
    return sum(len(names) for folder in folders for _, _, names in os.walk(folder))


def moment(chance, files_before, files_after):
    """A number of files and a delay. Most of a stage's time goes on imports, where a kill proves little."""
    if files_after == files_before:
        return files_before, chance.uniform(0, 2)
    return chance.randint(files_before + 1, files_after), chance.uniform(0, 0.02)


def run_and_kill(ws, stage, files, delay):
    """Kill the run and all that it started, `delay` seconds after `stage` has brought it to `files` files."""
    logs = [log_path(ws, name) for name in STAGES[STAGES.index(stage) :]]
    for log in logs:
        log.unlink(missing_ok=True)

    def is_there():
        assert run.poll() is None, "the run ended before it could be killed"
        return any(log.exists() for log in logs[1:]) or (logs[0].exists() and files_made(ws) >= files)

    arguments = [sys.executable, "-m", "reeltune", "run"]
    with subprocess.Popen(arguments, cwd=ws.root, env=child_environment(), start_new_session=True) as run:
        try:
            wait_for(is_there)
            time.sleep(delay)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)
    assert run.returncode == -signal.SIGKILL
    print(f"killed {stage} at {files_made(ws)} files")


def results(ws):
    """Without DVC's ignore files, and without what a killed writer left under a temporary name."""
    files = {
        Path(name, path): data
        for name in ("cache", "outputs")
        for path, data in files_in(ws.root / name).items()
    }
    return {
        path: data for path, data in files.items() if not any(part.startswith(".") for part in path.parts)
    }


@pytest.fixture(scope="module")
def prefect_url():
    with local_server(port := free_port(), has_ui=False):
        yield f"http://{LOOPBACK}:{port}/api"


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory, tiny_ltx):
    """Its workspace, and the number of files there before and after each stage."""
    folder = tmp_path_factory.mktemp("uninterrupted")
    ws = Workspace(bare_workspace(folder / "workspace", write_clips(folder / "clips"), tiny_ltx, SETTINGS))
    counts = [0]
    for stage in STAGES:
        run_here(ws.root, until=stage)
        counts.append(files_made(ws))
    return ws, counts


@pytest.mark.parametrize("first", range(0, KILLS, len(STAGES)))
def test_killed_runs_end_as_an_uninterrupted_one(
    first, uninterrupted, prefect_url, tmp_path, tiny_ltx, monkeypatch
):
    monkeypatch.setenv("PREFECT_API_URL", prefect_url)
    (whole, counts), chance = uninterrupted, random.Random(first)
    ws = Workspace(real_workspace(tmp_path / "workspace", whole.source, tiny_ltx, SETTINGS))
    for place, stage in enumerate(STAGES):
        if stage in COSTLIEST_FIRST[: KILLS - first]:
            run_and_kill(ws, stage, *moment(chance, *counts[place : place + 2]))
    command(ws.root, "reeltune", "run")
    assert Path("outputs/model/pytorch_lora_weights.safetensors") in results(ws)
    assert results(ws) == results(whole)
    assert json.loads(command(ws.root, "dvc", "status", "--json").stdout) == {}
