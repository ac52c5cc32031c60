"""Cached tensors to a trained model. A training that the store already holds is not repeated."""

import json
from pathlib import Path

from reeltune.files import link_tree, write_json
from reeltune.training.model_record import ModelRecord
from reeltune.workspace.layout import Workspace
from reeltune.workspace.reports import StageReport


def run(ws: Workspace) -> StageReport:
    record = ModelRecord.of(ws)
    folder = ws.store / "runs" / record.fingerprint
    is_new = not (folder / "history.json").exists()
    run_id = _train(ws, record, folder) if is_new else None
    link_tree(folder / "model", ws.trained_model)
    write_json(ws.history, json.loads((folder / "history.json").read_bytes()))
    summary = f"{record.train.steps} steps" if is_new else "already trained with this data and these settings"
    return StageReport(summary=summary, run_id=run_id)


def _train(ws: Workspace, record: ModelRecord, folder: Path) -> str | None:
    from reeltune.tracking.live import LiveRun
    from reeltune.training.loop import train

    tracked = LiveRun(ws, record)
    history: dict[int, dict[str, float]] = {}

    def report(step: int, metrics: dict[str, float]) -> None:
        history.setdefault(step, {"step": step}).update(metrics)
        tracked.log(step, metrics)

    train(ws, record, folder / "model", report)
    write_json(folder / "history.json", list(history.values()))
    tracked.close()
    return tracked.id
