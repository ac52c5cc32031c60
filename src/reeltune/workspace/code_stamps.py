"""Making the installed code a DVC dependency without writing its path into `dvc.lock`.

Each stage depends on `remote://reeltune-code/STAGE`. The committed DVC config points that name at copies
of the stamps in the workspace, so a fresh clone is clean. The uncommitted local config points it at the
installed package, so plain `dvc repro` notices an upgrade.
"""

from reeltune import stamps
from reeltune.files import write_text
from reeltune.workspace import dvc
from reeltune.workspace.layout import Workspace

REMOTE = "reeltune-code"
COPIES = ".reeltune/stamps"


def follow_installed_code(ws: Workspace) -> None:
    for stage in stamps.STAGES:
        write_text(ws.root / COPIES / stage, f"{stamps.stamp(stage)}\n")
    local_config = ws.root / ".dvc/config.local"
    if not local_config.exists() or str(stamps.FOLDER) not in local_config.read_text():
        with dvc.edit_config(ws.root, "local") as config:
            config["remote"][REMOTE] = {"url": str(stamps.FOLDER)}
