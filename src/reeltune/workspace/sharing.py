"""Which workspaces use a store, so that `gc` in one does not take what another needs."""

import os
from pathlib import Path

from reeltune.digests import digest
from reeltune.files import write_text
from reeltune.workspace.layout import Workspace


def announce(ws: Workspace) -> None:
    # A store inside its workspace moves with it, so that one is named relative to the store.
    place = os.path.relpath(ws.home, ws.store) if ws.store.is_relative_to(ws.home) else str(ws.home)
    write_text(ws.store / "workspaces" / digest(place), place)


def other_users(ws: Workspace) -> dict[Path, Path]:
    """The other workspaces' roots, by the note that names each."""
    notes = (ws.store / "workspaces").glob("[!.]*")
    roots = {note: (ws.store / note.read_text(encoding="utf-8")).resolve() for note in notes}
    return {note: root for note, root in roots.items() if root != ws.home}
