"""One run at a time in a workspace. The operating system drops the lock when its holder dies."""

import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from reeltune.digests import digest
from reeltune.errors import UserError
from reeltune.files import write_text
from reeltune.workspace.layout import Workspace


@contextmanager
def hold(ws: Workspace) -> Iterator[None]:
    """Hold the workspace. Nested calls and the holder's child processes share the hold."""
    note, variable = ws.state / "holder", f"REELTUNE_HOLDS_{digest(str(ws.root))[:8].upper()}"
    holder = note.read_text(encoding="utf-8") if note.exists() else None
    if holder and os.environ.get(variable) == holder:
        yield
        return

    lock = FileLock(ws.state / "run.lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(
            f"{ws.root} is in use by {holder or 'a run that is just starting'}. "
            "Wait for it to end, or stop it: its work is kept."
        ) from None
    try:
        command = " ".join([Path(sys.argv[0]).stem.replace("__main__", "reeltune"), *sys.argv[1:3]])
        since = time.strftime("%Y-%m-%d %H:%M:%S")
        os.environ[variable] = f"{command!r} (process {os.getpid()} on {socket.gethostname()}, since {since})"
        write_text(note, os.environ[variable])
        yield
    finally:
        os.environ.pop(variable, None)
        lock.release()
