"""The flow behind `reeltune run` and every deployment."""

from pathlib import Path
from typing import Any

from prefect import flow

from reeltune.flows.server import connected
from reeltune.tasks.retries import patient
from reeltune.tasks.stages import reproduce
from reeltune.tasks.summary import publish_summary
from reeltune.tasks.sync import push, sync
from reeltune.workspace.layout import Workspace
from reeltune.workspace.lock import hold
from reeltune.workspace.outcome import StageOutcome, run_outcome, stages_until
from reeltune.workspace.remote import push_is_due


@flow(name="reeltune")
def pipeline(
    workspace: str = ".", until: str | None = None, settings: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Take in changes to the dataset, run each stage that is out of date, and push to the remote.

    Args:
        workspace: The workspace's folder, on the machine that runs the flow.
        until: The last stage to run.
        settings: Values to write to params.yaml first, such as {"train.lr": 0.0001}.
    """
    ws, stages = Workspace.find(Path(workspace)), stages_until(until)
    outcomes: dict[str, StageOutcome] = {}
    with hold(ws):
        stale = patient(sync)(ws.root, settings or {})
        for place, stage in enumerate(stages):
            may_be_stale = not stale.isdisjoint(stages[: place + 1])
            outcomes[stage] = patient(reproduce).with_options(name=stage)(ws.root, stage, may_be_stale)
        outcome = run_outcome(ws, outcomes)
        publish_summary(outcome)
        if push_is_due(ws):
            patient(push)(ws.root)
    return outcome


def run_pipeline(root: Path, until: str | None) -> dict[str, Any]:
    with connected():
        return pipeline(str(root), until)
