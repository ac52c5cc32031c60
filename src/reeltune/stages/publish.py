"""Completing the MLflow record from the outputs, which DVC may have restored instead of making."""

import json

from reeltune.tracking.registry import register
from reeltune.tracking.runs import Run
from reeltune.training.model_record import ModelRecord
from reeltune.workspace.layout import Workspace
from reeltune.workspace.reports import StageReport


def run(ws: Workspace) -> StageReport:
    history, metrics = json.loads(ws.history.read_bytes()), json.loads(ws.metrics.read_bytes())
    tracked = Run(ws, ModelRecord.read(ws.trained_model))
    tracked.log_history([*history, {"step": history[-1]["step"], **metrics}])
    tracked.log_folder(ws.trained_model, "model")
    tracked.log_folder(ws.videos, "videos")
    tracked.finish()
    summary = register(tracked, ws.settings.publish.model_name, metrics.get("val_loss"))
    return StageReport(summary=summary, run_id=tracked.id)
