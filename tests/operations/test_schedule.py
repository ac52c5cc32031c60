"""`reeltune schedule` and `reeltune ui`, with the servers that they start."""

import signal
import socket

import httpx
import pytest

from reeltune.errors import UserError
from reeltune.processes import answers, free_port, is_free
from tests.operations.helpers import invoke, is_alive, run_versioned, start, wait_for
from tests.operations.nights import Deployment, ran
from tests.support.workspaces import add_clip

BRISK = {"PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "3", "PREFECT_RUNNER_POLL_FREQUENCY": "3"}


@pytest.mark.slow
def test_a_served_schedule_does_only_what_is_new_and_the_ui_shows_it(versioned, clips, tmp_path):
    run_id = run_versioned(versioned)["publish"].run_id
    port, ui_port = free_port(), free_port()
    arguments = ["schedule", "--interval", "12s", "--name", "nightly", "--port", port]
    with (
        start(
            versioned, tmp_path / "log", *arguments, PREFECT_HOME=str(tmp_path / "prefect"), **BRISK
        ) as served,
        httpx.Client(base_url=f"http://127.0.0.1:{port}/api", timeout=120) as api,
    ):
        wait_for(lambda: answers(f"http://127.0.0.1:{port}/api/health"), served)
        deployment = Deployment(api, "nightly", served)
        limit = deployment.call("GET", deployment.path)["global_concurrency_limit"]["limit"]
        assert limit == 1
        _, summary = deployment.night()
        assert (ran(summary), run_id in summary) == ([], True)
        add_clip(clips, "red", "up")
        _, summary = deployment.night(until="latents")
        assert "1 encoded, 6 reused" in summary

        with start(versioned, tmp_path / "ui", "ui", "--port", ui_port, "--prefect-port", port) as ui:
            wait_for(lambda: "Ctrl-C" in ui.output(), ui)
            assert f"Prefect: http://127.0.0.1:{port}\n" in ui.output()
            query = {"run_uuid": run_id, "path": "videos/00-a-red-ball-moves-left.mp4"}
            assert (
                b"ftyp"
                in httpx.get(f"http://127.0.0.1:{ui_port}/get-artifact", params=query, timeout=120).content
            )
            assert (
                "<title>Prefect"
                in httpx.get(f"http://127.0.0.1:{port}", follow_redirects=True, timeout=120).text
            )
            for process, stop in [(ui, signal.SIGINT), (served, signal.SIGTERM)]:
                family = process.family()
                process.send_signal(stop)
                assert process.wait(120) == 0, process.output()
                wait_for(lambda family=family: not any(map(is_alive, family)))
    assert is_free(port)
    assert is_free(ui_port)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--cron", "nightly"], "is no cron expression"),
        (["--cron", "0 2 * * *", "--timezone", "Mars/Olympus"], "--timezone"),
        (["--cron", "0 2 * * *", "--interval", "1h"], "not both"),
        (["--interval", "1h", "-S", "train.lrr=1"], "Did you mean train.lr"),
        (["--name", "a/b"], "--name"),
    ],
)
def test_a_bad_schedule_is_refused_before_anything_starts(workspace, arguments, message):
    with pytest.raises(UserError, match=message):
        invoke(workspace, "schedule", *arguments)


@pytest.mark.parametrize("command", ["ui", "schedule"])
def test_a_busy_port_is_named(workspace, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(UserError, match=f"Port {port} is in use.*--port"):
            invoke(workspace, command, "--port", port)
