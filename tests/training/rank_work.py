"""What the launcher's tests ask of ranks. It is apart from them so that a rank imports little."""

import os
import signal
import threading

from reeltune.errors import UserError


def describe_share(ws, items):
    return {"rank": os.environ.get("RANK"), "items": items, "seed": ws.settings.seed}


def misbehave(ws, items):
    """The first rank would wait for ever, as it does in a collective with a dead peer."""
    (ws.root / f"rank-{os.getpid()}").touch()
    if items == ["die"]:
        os.kill(os.getpid(), signal.SIGKILL)
    if items == ["lose the machine"]:
        os.kill(os.getppid(), signal.SIGKILL)  # the `reeltune join` that the test started
    if items == ["refuse"]:
        raise UserError("clip.mp4 is unreadable.")
    threading.Event().wait()
