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
from reeltune.workspace.stage_starter import StageStarter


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
    with hold(ws), StageStarter(ws.root) as starter:
        return _run_stages(ws, stages, patient(sync)(ws.root, settings or {}), starter)


def run_synced(root: Path, until: str | None, stale: set[str]) -> dict[str, Any]:
    """The same flow for `reeltune run`, which has synced already to learn whether there is work."""

    @flow(name=pipeline.name, description=pipeline.description)
    def after_sync(workspace: str, until: str | None) -> dict[str, Any]:
        return _run_stages(Workspace(Path(workspace)), stages_until(until), stale, starter)

    with StageStarter(root) as starter, connected():
        return after_sync(str(root), until)


def _run_stages(
    ws: Workspace, stages: tuple[str, ...], stale: set[str], starter: StageStarter
) -> dict[str, Any]:
    outcomes: dict[str, StageOutcome] = {}
    for place, stage in enumerate(stages):
        may_be_stale = not stale.isdisjoint(stages[: place + 1])
        outcomes[stage] = patient(reproduce).with_options(name=stage)(ws.root, stage, may_be_stale, starter)
    outcome = run_outcome(ws, outcomes)
    publish_summary(outcome)
    if push_is_due(ws):
        patient(push)(ws.root)
    return outcome
