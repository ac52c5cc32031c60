"""The result of a run, in the form that `reeltune run --json` prints."""

from collections.abc import Collection
from typing import Any

from reeltune.errors import UserError, did_you_mean
from reeltune.stamps import STAGES
from reeltune.store.entries import SUFFIX
from reeltune.tracking.client import store_id
from reeltune.workspace.layout import Workspace
from reeltune.workspace.remote import push_is_due
from reeltune.workspace.reports import StageReport, read_report

StageOutcome = dict[str, Any]


def stages_until(last: str | None) -> tuple[str, ...]:
    if last is not None and last not in STAGES:
        raise UserError(f"{last} is not a stage.{did_you_mean(last, STAGES)} Stages: {', '.join(STAGES)}.")
    return STAGES[: STAGES.index(last) + 1] if last else STAGES


def has_work(ws: Workspace, stale: Collection[str], stages: Collection[str]) -> bool:
    return any(stage in stale or is_due(ws, stage) for stage in stages) or push_is_due(ws)


def is_due(ws: Workspace, stage: str) -> bool:
    """DVC cannot see MLflow: `publish` is also due until it has succeeded with the store now in use."""
    return stage == "publish" and published_run(ws) is None


def published_run(ws: Workspace) -> str | None:
    report = read_report(ws, "publish")
    return report.run_id if report and report.store == store_id(ws) else None


def stage_outcome(ws: Workspace, stage: str, report: StageReport | None, seconds: float) -> StageOutcome:
    """Without a report the stage did not run: it was up to date, or DVC restored its outputs."""
    outcome = {"status": "ran" if report else "unchanged", "seconds": round(seconds, 2)}
    folders = {"latents": [ws.latents], "embeddings": [ws.captions, ws.prompts]}.get(stage)
    if folders:
        in_use = {path.name for folder in folders for path in folder.glob(f"*{SUFFIX}")}
        counts = report or StageReport(reused=len(in_use))
        outcome |= {"computed": counts.computed, "reused": counts.reused}
    return outcome | {"summary": report.summary if report else ""}


def run_outcome(ws: Workspace, stages: dict[str, StageOutcome]) -> dict[str, Any]:
    """`run_id` is the run that describes the outputs, if this run got as far as training."""
    trained = read_report(ws, "train") if "train" in stages else None
    run_id = published_run(ws) if "publish" in stages else trained and trained.run_id
    return {"run_id": run_id, "stages": stages}
