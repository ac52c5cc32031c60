"""The launcher: shares, failures, stops and a second machine."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch

from reeltune.environment import child_environment
from reeltune.errors import StageFailed, UserError
from reeltune.training.ranks import job, nodes, spread
from tests.support.folders import files_in
from tests.support.workspaces import bare_workspace, run_here
from tests.training.rank_work import describe_share, misbehave
from tests.training.support import configured, wait_for, weights_in

pytestmark = pytest.mark.slow


def have_all_ended(ws):
    def has_ended(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        return True

    return all(has_ended(int(path.name.removeprefix("rank-"))) for path in ws.root.glob("rank-*"))


@contextmanager
def second_machine(ws):
    command = [sys.executable, "-m", "reeltune", "join"]
    with subprocess.Popen(command, cwd=ws.root, env=child_environment(), stderr=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setattr(nodes, "SECONDS_OF_GRACE", 0.1)


def test_items_are_dealt_to_as_many_ranks_as_they_need(fresh):
    ws = fresh({"train.processes": 4})
    ws.settings = ws.with_overrides({"seed": 9})  # ranks get the stage's settings, whatever the file says
    (abandoned := job.jobs_folder(ws) / "of-a-killed-run").mkdir(parents=True)
    os.utime(abandoned, (0, 0))
    assert spread(ws, describe_share, []) == []
    assert spread(ws, describe_share, ["a"]) == [{"rank": None, "items": ["a"], "seed": 9}]
    assert spread(ws, describe_share, "ab") == [
        {"rank": "0", "items": ["a"], "seed": 9},
        {"rank": "1", "items": ["b"], "seed": 9},
    ]
    assert not any(job.jobs_folder(ws).iterdir())


@pytest.mark.parametrize(
    ("deed", "kind", "message"),
    [("die", StageFailed, "Rank 1 of 2 on .* was ended by a signal"), ("refuse", UserError, "^clip.mp4 is")],
)
def test_a_failing_rank_ends_the_others(fresh, deed, kind, message):
    ws = fresh({"train.processes": 2})
    with pytest.raises(kind, match=message):
        spread(ws, misbehave, ["wait", deed])
    assert have_all_ended(ws)


def test_a_machine_that_never_comes_ends_the_run(fresh, monkeypatch):
    monkeypatch.setattr(nodes, "SECONDS_TO_JOIN", 0)
    with pytest.raises(UserError, match="only 1 of 2 machines"):
        spread(fresh({"train.nodes": 2}), describe_share, "ab")


def test_a_lost_machine_ends_the_run(fresh, monkeypatch):
    def lose_patience_when_it_dies():
        machine.wait()
        monkeypatch.setattr(job, "SECONDS_OF_SILENCE", 2)

    ws = fresh({"train.nodes": 2})
    with second_machine(ws) as machine:
        threading.Thread(target=lose_patience_when_it_dies).start()
        with pytest.raises(StageFailed, match="node 1, has gone silent"):
            spread(ws, misbehave, ["wait", "lose the machine"])
    wait_for(lambda: have_all_ended(ws))  # the lost machine's rank too, which nobody was left to end


def test_two_machines_encode_train_and_validate_as_one_does(workspace, tmp_path, clips, tiny_ltx):
    alone = configured(bare_workspace(tmp_path / "alone", clips, tiny_ltx), {"train.lr": 1e-3})
    run_here(alone.root, until="validate")
    ws = configured(workspace, {"train.lr": 1e-3, "train.nodes": 2})
    with second_machine(ws) as machine:
        run_here(ws.root, until="validate")
        machine.terminate()
        assert machine.stderr.read().count(b"Running ranks 1 of 2") == 4
    assert machine.returncode == 0
    assert files_in(ws.root / "cache") == files_in(alone.root / "cache")
    torch.testing.assert_close(
        weights_in(ws.trained_model), weights_in(alone.trained_model), atol=1e-5, rtol=0
    )
    assert json.loads(ws.metrics.read_text()) == pytest.approx(
        json.loads(alone.metrics.read_text()), abs=1e-5
    )
