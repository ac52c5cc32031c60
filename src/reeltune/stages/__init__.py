"""The stages. Each module's `run(workspace)` reads its inputs, calls the library and writes its outputs."""

import importlib
import logging

from reeltune.console import log
from reeltune.errors import UserError
from reeltune.workspace.code_stamps import follow_installed_code
from reeltune.workspace.layout import Workspace
from reeltune.workspace.reports import StageReport, log_path, report_path, write_report


def run_stage(ws: Workspace, stage: str) -> StageReport:
    """Run one stage in this process, leaving its log and report for the flow."""
    report_path(ws, stage).unlink(missing_ok=True)
    log_path(ws, stage).parent.mkdir(parents=True, exist_ok=True)
    log_file = logging.FileHandler(log_path(ws, stage), "w", encoding="utf-8", errors="backslashreplace")
    log.addHandler(log_file)
    try:
        follow_installed_code(ws)
        report: StageReport = importlib.import_module(f"{__name__}.{stage}").run(ws)
        log.info("%s: %s", stage, report.summary)
    except UserError as error:
        write_report(ws, stage, StageReport(error=str(error)))
        raise
    finally:
        log.removeHandler(log_file)
        log_file.close()
    write_report(ws, stage, report)
    return report
