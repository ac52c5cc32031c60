"""Running a stage through DVC, which keeps `dvc.lock` true and decides whether there is work."""

import subprocess
import time
from pathlib import Path

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE

from reeltune.environment import child_environment
from reeltune.errors import StageFailed, UserError
from reeltune.workspace import dvc
from reeltune.workspace.layout import Workspace
from reeltune.workspace.outcome import StageOutcome, is_due, stage_outcome
from reeltune.workspace.reports import UNDER_FLOW, log_path, read_report, report_path


@task(cache_policy=NO_CACHE)
def reproduce(root: Path, stage: str) -> StageOutcome:
    ws, started = Workspace(root), time.monotonic()
    force = ["--force"] if is_due(ws, stage) else []
    if stage != "publish":  # its report is also the note of which run is current
        report_path(ws, stage).unlink(missing_ok=True)
    log = log_path(ws, stage)
    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_bytes(b"")
    exit_code = _run_and_relay([*dvc.COMMAND, "repro", "--single-item", *force, stage], root, log)

    report = read_report(ws, stage) if exit_code or log.stat().st_size else None
    if report and report.error:
        raise UserError(report.error)
    if exit_code:
        raise StageFailed(f"The {stage} stage failed; its output is above. Finished work is kept.")
    if not report:
        get_run_logger().info("%s is up to date.", stage)
    return stage_outcome(ws, stage, report, time.monotonic() - started)


def _run_and_relay(command: list[str], root: Path, log: Path) -> int:
    """The stage keeps the terminal for its progress bars; Prefect gets the lines of its log file."""
    logger, environment = get_run_logger(), child_environment(**{UNDER_FLOW: "1"})
    process = subprocess.Popen(command, cwd=root, env=environment, stdout=subprocess.DEVNULL)
    with process, log.open(encoding="utf-8", errors="replace") as lines:
        while True:
            has_ended = process.poll() is not None
            for line in lines.readlines():
                logger.info("%s", line.rstrip())
            if has_ended:
                return process.returncode
            time.sleep(0.05)
