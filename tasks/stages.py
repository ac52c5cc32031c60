"""Running a stage through DVC, which keeps `dvc.lock` true and decides whether there is work."""

import subprocess
import time
from contextlib import suppress
from pathlib import Path

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.exceptions import TerminationSignal
from prefect.runtime import flow_run

from reeltune import console
from reeltune.errors import StageFailed, Unreachable, UserError
from reeltune.processes import tethered
from reeltune.tracking import FLOW_RUN_ID, FLOW_RUN_URL
from reeltune.workspace.layout import Workspace
from reeltune.workspace.outcome import StageOutcome, is_due, stage_outcome
from reeltune.workspace.remote import without_logins
from reeltune.workspace.reports import UNDER_FLOW, StageReport, log_path, read_report, report_path
from reeltune.workspace.stage_starter import StageStarter


@task(cache_policy=NO_CACHE)
def reproduce(root: Path, stage: str, may_be_stale: bool, starter: StageStarter) -> StageOutcome:
    ws, started = Workspace(root), time.monotonic()
    force = is_due(ws, stage)
    if stage != "publish":  # its report is also the note of which run is current
        report_path(ws, stage).unlink(missing_ok=True)
    report = _run(ws, stage, force, starter) if may_be_stale or force else None
    if not report:
        get_run_logger().info("%s is up to date.", stage)
    return stage_outcome(ws, stage, report, time.monotonic() - started)


def _run(ws: Workspace, stage: str, force: bool, starter: StageStarter) -> StageReport | None:
    """The stage's report; None if DVC had no need to run it."""
    log = log_path(ws, stage)
    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_bytes(b"")
    link = {FLOW_RUN_ID: flow_run.id, FLOW_RUN_URL: without_logins(flow_run.ui_url or "")}
    process = starter.start(stage, force=force, **link, **{UNDER_FLOW: "1"})
    with tethered(process.pid):
        try:
            _relay(process, log)
        except BaseException:
            _stop(process)
            if (report := read_report(ws, stage)) and report.error:  # it says what was saved
                console.log.warning("%s", report.error)
            raise

    report = read_report(ws, stage) if process.returncode or log.stat().st_size else None
    if report and report.error:
        raise (Unreachable if report.is_transient else UserError)(report.error)
    if process.returncode:
        raise StageFailed(f"The {stage} stage failed; its output is above. Finished work is kept.")
    return report


def _relay(process: subprocess.Popen[bytes], log: Path) -> None:
    """The stage keeps the terminal for its progress bars; Prefect gets the lines of its log file."""
    with log.open(encoding="utf-8", errors="replace") as lines:
        while True:
            has_ended = process.poll() is not None
            for line in lines.readlines():
                get_run_logger().info("%s", line.rstrip())
            if has_ended:
                return
            time.sleep(0.02)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Wait while the stage saves. A second Ctrl-C reaches it from the terminal, and is its to act on."""
    process.terminate()
    while process.poll() is None:
        with suppress(KeyboardInterrupt, TerminationSignal):
            process.wait()
