"""The flow under signals and faults, and the sweep."""

import json
import os
import re
import signal

import psutil
import pytest
from mlflow import MlflowClient
from prefect import flow, task

from reeltune.errors import Unreachable, UserError
from reeltune.flows.server import connected
from reeltune.processes import free_port
from reeltune.tasks import retries
from reeltune.workspace import dvc
from reeltune.workspace.layout import Workspace
from reeltune.workspace.stage_starter import StageStarter
from tests.operations.helpers import Background, invoke, is_alive, run_versioned, start, wait_for
from tests.support.workspaces import command

pytestmark = pytest.mark.slow


def test_a_stopped_or_killed_flow_lets_training_save_and_leaves_nothing_running(versioned, tmp_path):
    run_versioned(versioned)
    endless = [
        "-S",
        "train.steps=1000000",
        "-S",
        "train.validate_every=0",
        "-S",
        "train.checkpoint_every=1000000",
    ]
    mlflow = MlflowClient(f"sqlite:///{versioned}/mlflow.db")
    experiment = mlflow.get_experiment_by_name("reeltune").experiment_id

    def latest():
        return mlflow.search_runs([experiment], "params.`train.steps` = '1000000'")

    def logged_steps():
        return [
            point.step
            for run in latest()
            for point in mlflow.get_metric_history(run.info.run_id, "train_loss")
        ]

    def saved_step():
        folders = (Workspace(versioned).store / "runs" / latest()[0].data.tags["reeltune.fingerprint"]).glob(
            "checkpoints/step-*"
        )
        return max(int(folder.name.removeprefix("step-")) for folder in folders)

    saved = 4
    for stop in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT):
        with start(versioned, tmp_path / "log", "run", *endless) as run:
            wait_for(lambda saved=saved: max(logged_steps(), default=0) > saved, run, pause=1)
            family = run.family()
            os.killpg(run.pid, stop) if stop == signal.SIGINT else run.send_signal(stop)  # Ctrl-C reaches all
            assert run.wait(300) != 0
            if stop == signal.SIGKILL:
                assert "train" in dvc.status(versioned)  # waits for the stage, where DVC would call it busy
            assert saved_step() > saved
            saved = saved_step()
            assert stop == signal.SIGKILL or f"{saved}" in run.output().partition("Stopped")[2]
            assert not re.search("Traceback|ERROR", run.output())
            wait_for(lambda family=family: not any(map(is_alive, family)))
    assert [run.info.status for run in latest()] == ["KILLED"]
    assert len(logged_steps()) == len(set(logged_steps()))


def test_locks_left_by_a_killed_dvc_do_not_block(versioned):
    locks = versioned / ".dvc/tmp/rwlock"
    with Background(["true"], versioned / ".reeltune/log") as zombie:
        wait_for(lambda: psutil.Process(zombie.pid).status() == psutil.STATUS_ZOMBIE)
        for left in (
            "",
            json.dumps({"write": {str(versioned / "data/raw"): {"pid": zombie.pid, "cmd": "dvc"}}}),
        ):
            locks.write_text(left)
            assert "ingest" in dvc.status(versioned)


def test_only_a_deployment_retries_and_only_when_a_server_does_not_answer(monkeypatch):
    monkeypatch.setattr(retries, "SECONDS_BEFORE_RETRIES", [0.1, 0.1])

    def attempts(error):
        calls = []

        @task
        def fail():
            calls.append(error)
            raise error("no")

        with connected(), pytest.raises(error):
            flow(lambda: retries.patient(fail)(), name="retries")()
        return len(calls)

    assert attempts(Unreachable) == 1
    monkeypatch.setenv("PREFECT__RUNTIME__DEPLOYMENT__ID", "nightly")
    assert (attempts(Unreachable), attempts(UserError), attempts(RuntimeError)) == (3, 1, 1)


def test_a_prefect_server_that_is_down_gets_a_message(versioned):
    url = f"http://127.0.0.1:{free_port()}/api"
    said = command(versioned, "reeltune", "run", expect=2, PREFECT_API_URL=url).stderr
    assert f"the server at {url} does not answer" in said


def test_a_sweep_trains_children_over_one_cache_and_outlasts_a_failure(versioned):
    first = run_versioned(versioned)["publish"].run_id
    ws = Workspace(versioned)
    params, latents = (
        ws.params.read_bytes(),
        {p: p.stat().st_mtime_ns for p in ws.latent_shelf.folder.glob("*/*")},
    )
    for axis, message in {"train.lr=0.1": "a list of values", "train.lr=[0.1,-1]": "cannot be -1"}.items():
        with pytest.raises(UserError, match=message):
            invoke(versioned, "sweep", axis)

    axis = "data.buckets=[[[9,64,64]], [[10,64,64]]]"  # LTX cannot take ten frames
    result = command(versioned, "reeltune", "sweep", "--json", "train.lr=[0.01,0.02]", axis, expect=1)
    trials = json.loads(result.stdout)["trials"]
    assert [trial["error"] is None for trial in trials] == [True, False, True, False]
    mlflow = MlflowClient(f"sqlite:///{versioned}/mlflow.db")
    children = [mlflow.get_run(trial["run_id"]) for trial in trials[::2]]
    assert [child.data.params["train.lr"] for child in children] == ["0.01", "0.02"]
    assert children[0].info.run_id == first
    (parent,) = {child.data.tags["mlflow.parentRunId"] for child in children}
    assert mlflow.get_run(parent).info.status == "FINISHED"
    assert ws.params.read_bytes() == params
    assert {p: p.stat().st_mtime_ns for p in ws.latent_shelf.folder.glob("*/*")} == latents


def test_a_waiting_dvc_process_is_replaced_if_it_dies_and_ends_with_the_flow(versioned):
    def waiting():
        return [child for child in psutil.Process().children() if "dvc_repro" in " ".join(child.cmdline())]

    with StageStarter(versioned) as starter:
        (first,) = wait_for(waiting)
        first.kill()
        wait_for(lambda: not is_alive(first))
        assert starter.start("ingest", force=False).wait() == 0
        (second,) = wait_for(waiting)
    assert not second.is_running()
    assert "ingest" not in dvc.status(versioned)
