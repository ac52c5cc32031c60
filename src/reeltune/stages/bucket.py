"""Clips to samples, for the model that this stage pins, and the report on them."""

from reeltune.console import log
from reeltune.data.findings import Findings, log_set_aside
from reeltune.data.plan import check_enough, plan
from reeltune.data.records import Clip
from reeltune.data.report import write_report
from reeltune.digests import Memo
from reeltune.tables import read_table, write_record, write_table
from reeltune.workspace.layout import Workspace
from reeltune.workspace.prepare import checked_model
from reeltune.workspace.reports import StageReport


def run(ws: Workspace) -> StageReport:
    settings = ws.settings.data
    with Memo(ws.memo) as memo:
        model = checked_model(ws, ws.settings, memo)
        planned = plan(read_table(ws.clips, Clip), settings, model.geometry, model.task)
        findings = Findings(planned, settings)
        write_report(ws.report, findings, ws.dataset, memo)
    samples, set_aside = planned.samples, planned.set_aside
    log_set_aside(set_aside)
    check_enough(samples, set_aside, settings)
    for warning in findings.warnings():
        log.warning("%s", warning)
    write_record(ws.model_lock, model)
    write_table(ws.samples, samples)
    write_table(ws.set_aside, set_aside)
    return StageReport(summary=findings.summary())
