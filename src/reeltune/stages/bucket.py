"""Clips to samples, for the model that this stage pins."""

from reeltune.console import log
from reeltune.data.plan import plan
from reeltune.data.records import Clip
from reeltune.digests import Memo
from reeltune.errors import UserError
from reeltune.tables import read_table, write_record, write_table
from reeltune.workspace.layout import Workspace
from reeltune.workspace.prepare import checked_model
from reeltune.workspace.reports import StageReport


def run(ws: Workspace) -> StageReport:
    with Memo(ws.memo) as memo:
        model = checked_model(ws, ws.settings, memo)
    planned = plan(read_table(ws.clips, Clip), ws.settings.data, model.geometry, model.task)
    for clip in planned.set_aside:
        log.warning("%s is set aside: %s.", clip.path, clip.reason)
    held_out = sum(sample.split == "val" for sample in planned.samples)
    if held_out == len(planned.samples):
        raise UserError("No clip is left to train on. Mend the clips above, or lower data.val_fraction.")
    if not held_out:
        log.warning("No clip fell to validation, so there is no val_loss. Raise data.val_fraction.")
    write_record(ws.model_lock, model)
    write_table(ws.samples, planned.samples)
    write_table(ws.set_aside, planned.set_aside)
    training = len(planned.samples) - held_out
    return StageReport(summary=f"{training} training and {held_out} validation samples")
