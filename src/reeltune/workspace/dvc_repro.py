"""`dvc repro` as the flow runs it: SIGTERM goes to the running stage, which may then save its work.

Plain DVC would die at once and leave the stage running.
"""

import logging
import signal
import sys
import threading
import time
from contextlib import suppress

import psutil
from dvc.cli import main
from filelock import FileLock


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


if __name__ == "__main__":
    logging.getLogger("dvc.cli").addFilter(_is_news)
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    threading.Thread(target=_stop_stage, args=[stop], daemon=True).start()
    lock, *arguments = sys.argv[1:]
    with FileLock(lock):
        sys.exit(main(["repro", *arguments]))
