"""Completing the MLflow record from the outputs, which DVC may have restored instead of making."""

import json

from reeltune.tracking import gate
from reeltune.tracking.client import connect, store_id
from reeltune.tracking.provenance import describe
from reeltune.tracking.registry import CHAMPION, MODEL_VERSION, aliases, register
from reeltune.tracking.runs import Run
from reeltune.training.model_record import ModelRecord
from reeltune.workspace.layout import Workspace
from reeltune.workspace.reports import StageReport


def run(ws: Workspace) -> StageReport:
    record = ModelRecord.read(ws.trained_model)
    history, metrics = json.loads(ws.history.read_bytes()), json.loads(ws.metrics.read_bytes())
    with connect(ws) as client:
        tracked = Run.of(client, ws, record)
        describe(tracked, ws, record, "decode")
        tracked.log_history(history)
        tracked.log_latest(metrics, history[-1]["step"])
        for name, path in {"videos": ws.videos, "validation": ws.validation, "dataset": ws.report}.items():
            if path.exists():
                tracked.log_path(path, name)
        version = register(tracked, ws)
        decision = gate.decide(client, ws, version)
        tracked.set_tags(decision | {MODEL_VERSION: str(version.version), gate.EXAM: gate.exam(ws)})
        tracked.set_status("FINISHED")
        champion = (aliases(client, version.name) or {}).get(CHAMPION)

    title, reason = f"{version.name} version {version.version}", decision.get("gate.reason")
    if champion == str(version.version):
        won = decision.get("gate.decision") == "promoted"
        summary = f"{title} is the champion" + (f": {reason}" if won else "")
    elif decision["gate.decision"] == "promoted":
        summary = f"{title} was the champion before; `reeltune promote {version.version}` makes it so again"
    else:
        summary = f"{title} is registered, not promoted: {reason}"
    return StageReport(summary=summary, run_id=tracked.id, store=store_id(ws))
