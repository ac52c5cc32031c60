"""Logging a training while it runs. The tracking store can be slow or gone without training noticing."""

import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from mlflow.system_metrics.metrics.cpu_monitor import CPUMonitor
from mlflow.system_metrics.metrics.disk_monitor import DiskMonitor
from mlflow.system_metrics.metrics.gpu_monitor import GPUMonitor

from reeltune.console import log
from reeltune.tracking.client import connect
from reeltune.tracking.provenance import describe
from reeltune.tracking.runs import Run, status_after
from reeltune.training.model_record import ModelRecord
from reeltune.workspace.layout import Workspace
from reeltune.workspace.remote import without_logins

SECONDS_BETWEEN_BATCHES = 2
SECONDS_BETWEEN_ATTEMPTS = 30
SECONDS_BETWEEN_SYSTEM_SAMPLES = 10
SECONDS_TO_CLOSE = {"FINISHED": 120, "FAILED": 20, "KILLED": 20}


class LiveRun:
    """Queues what it is given for a background thread. No method raises, and only `close` waits.

    As a context manager it closes as FINISHED, as KILLED on KeyboardInterrupt or SystemExit, else as FAILED.
    """

    def __init__(self, ws: Workspace, record: ModelRecord) -> None:
        self.id: str | None = None  # known once the store has answered
        self._ws, self._record = ws, record
        self._rows: deque[dict[str, float]] = deque()
        self._paths: deque[tuple[Path, str]] = deque()
        self._status = "RUNNING"
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_trying, name="mlflow", daemon=True)
        self._thread.start()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """A step that the run holds already is skipped, so a resumed training may replay its history."""
        self._rows.append({**metrics, "step": step})

    def log_path(self, path: Path, name: str) -> None:
        """Upload a file or a folder's files as the artifact folder `name`, unless it is gone by then."""
        self._paths.append((path, name))

    def close(self, status: str = "FINISHED") -> None:
        """Send what is left and end the run as FINISHED, KILLED or FAILED. Only the first call counts."""
        if not self._closing.is_set():
            self._status = status
            self._closing.set()
            self._thread.join(SECONDS_TO_CLOSE[status])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(status_after(kind))

    def _keep_trying(self) -> None:
        has_warned = False
        while True:
            is_last_attempt = self._closing.is_set()
            try:
                with connect(self._ws) as client:
                    return self._stream(Run.of(client, self._ws, self._record))
            except Exception as error:
                if not has_warned:
                    cause = without_logins(str(error)).split(". ")[0].rstrip(".")
                    log.warning("%s. Training goes on, and `publish` completes the record.", cause)
                    has_warned = True
            if is_last_attempt:
                return None
            self._closing.wait(SECONDS_BETWEEN_ATTEMPTS)

    def _stream(self, run: Run) -> None:
        self.id = run.id
        run.set_status("RUNNING")
        describe(run, self._ws, self._record, "embeddings")
        monitors, next_sample = _system_monitors(), 0.0
        while True:
            is_last = self._closing.wait(SECONDS_BETWEEN_BATCHES)
            if time.monotonic() >= next_sample:
                next_sample = time.monotonic() + SECONDS_BETWEEN_SYSTEM_SAMPLES
                sample = _sample(monitors)
                run.log_history({"step": run.next_step(name), name: value} for name, value in sample.items())
            self._send(run)
            if is_last:
                return run.set_status(self._status)

    def _send(self, run: Run) -> None:
        """Items leave their queue only once the store has them."""
        rows = self._rows.copy()
        run.log_history(rows)
        for _ in rows:
            self._rows.popleft()
        while self._paths:
            path, name = self._paths[0]
            with suppress(FileNotFoundError):
                if path.exists():
                    run.log_path(path, name)
            self._paths.popleft()


def _system_monitors() -> list[Any]:
    monitors = [CPUMonitor(), DiskMonitor()]
    with suppress(ImportError, RuntimeError):  # no NVIDIA GPU
        monitors.append(GPUMonitor())
    return monitors


def _sample(monitors: list[Any]) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for monitor in monitors:
        monitor.collect_metrics()
        metrics |= {f"system/{name}": value for name, value in monitor.aggregate_metrics().items()}
        monitor.clear_metrics()
    return metrics
