"""`dvc repro` as the flow runs it: SIGTERM goes to the running stage, which may then save its work.

Plain DVC would die at once and leave the stage running. `StageStarter` starts this module, and says on
standard input what to run.
"""

import importlib
import json
import logging
import os
import signal
import sys
import threading
import time
from contextlib import suppress

import psutil
from dvc.cli import main
from filelock import FileLock

IMPORTED_ON_USE = [
    "dvc.cli.parser",
    "dvc.repo.reproduce",
    "dvc.repo.index",
    "dvc.stage",
    "dvc.scm",
    "dulwich.repo",
]


def _stop_stage(asked: threading.Event) -> None:
    asked.wait()
    if not psutil.Process().children():
        signal.raise_signal(signal.SIGINT)  # DVC is hashing files
    told: set[psutil.Process] = set()
    while True:  # a stage may be just about to start
        for stage in set(psutil.Process().children()) - told:
            with suppress(psutil.NoSuchProcess):
                stage.terminate()
            told.add(stage)
        time.sleep(0.1)


def _is_news(record: logging.LogRecord) -> bool:
    """A stage that exits with 2 has left a message, which the flow shows."""
    error = record.exc_info and record.exc_info[1]
    return not (error and str(error.__cause__).endswith("exited with 2"))


def _await_order() -> bytes:
    """Empty if the flow ends first."""
    with suppress(KeyboardInterrupt):
        for module in IMPORTED_ON_USE:
            importlib.import_module(module)
        return sys.stdin.buffer.read()
    return b""


if __name__ == "__main__" and (sent := _await_order()):
    order = json.loads(sent)
    os.environ.update(order["variables"])
    logging.getLogger("dvc.cli").addFilter(_is_news)
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    threading.Thread(target=_stop_stage, args=[stop], daemon=True).start()
    with FileLock(sys.argv[1]):
        sys.exit(main(["repro", *order["arguments"]]))
