"""What a stage's process tells the flow that started it."""

from pathlib import Path

from reeltune.tables import Record, read_record, write_record
from reeltune.workspace.layout import Workspace

UNDER_FLOW = "REELTUNE_UNDER_FLOW"  # set for a stage whose error the flow will show


class StageReport(Record):
    summary: str = ""
    computed: int = 0
    reused: int = 0
    run_id: str | None = None
    store: str | None = None  # which tracking store has `run_id`
    error: str | None = None  # the message of a UserError
    is_transient: bool = False


def report_path(ws: Workspace, stage: str) -> Path:
    return ws.state / "reports" / f"{stage}.json"


def log_path(ws: Workspace, stage: str) -> Path:
    return ws.state / "logs" / f"{stage}.log"


def write_report(ws: Workspace, stage: str, report: StageReport) -> None:
    write_record(report_path(ws, stage), report)


def read_report(ws: Workspace, stage: str) -> StageReport | None:
    path = report_path(ws, stage)
    return read_record(path, StageReport) if path.exists() else None
