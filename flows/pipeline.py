"""The flow behind `reeltune run` and every deployment."""

from pathlib import Path
from typing import Any

from prefect import flow

from reeltune.tasks.stages import reproduce
from reeltune.tasks.summary import publish_summary
from reeltune.tasks.sync import sync
from reeltune.workspace.layout import Workspace
from reeltune.workspace.outcome import run_outcome, stages_until


@flow(name="reeltune")
def pipeline(
    workspace: str = ".", until: str | None = None, settings: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Take in changes to the dataset, then run each stage that is out of date."""
    root = Workspace.find(Path(workspace)).root
    stages = stages_until(until)
    sync(root, settings or {})
    outcomes = {stage: reproduce.with_options(name=stage)(root, stage) for stage in stages}
    outcome = run_outcome(Workspace(root), outcomes)
    publish_summary(outcome)
    return outcome
