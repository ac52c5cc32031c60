"""The dataset's files to a table of clips."""

from reeltune.data.ingest import ingest
from reeltune.digests import Memo
from reeltune.tables import write_table
from reeltune.workspace.layout import Workspace
from reeltune.workspace.reports import StageReport


def run(ws: Workspace) -> StageReport:
    with Memo(ws.memo) as memo:
        clips = list(ingest(ws.dataset, ws.settings.data, memo, origin=ws.source))
    write_table(ws.clips, clips)
    return StageReport(summary=f"{len(clips)} clips")
