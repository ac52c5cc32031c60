"""Decoding in other processes, so that a decoder which hangs or crashes costs one clip and not the run."""

import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any, Generic, TypeVar

from reeltune.data.limits import Unreadable

Job = TypeVar("Job")
Result = TypeVar("Result")

PATIENCE = 120.0  # seconds without a frame or a packet
MOST_WORKERS = 8

_parent: Any = None  # in a worker, its end of the pipe
_last_beat = 0.0


def heartbeat() -> None:
    """Say that the decoder is getting on. Outside a worker this does nothing."""
    global _last_beat
    if _parent and (now := time.monotonic()) - _last_beat > PATIENCE / 20:
        _last_beat = now
        _parent.send(("beat", None))


def _serve(pipe: Any, work: Callable[[Any], Iterable[object]], inherited: list[Any]) -> None:
    global _parent
    _parent = pipe
    for end in inherited:  # else no worker would see the pipe close when the parent is killed
        end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        while True:
            job = pipe.recv()
            try:
                for result in work(job):
                    pipe.send(("result", result))
            except Unreadable as error:
                pipe.send(("result", error))
            except Exception:
                pipe.send(("bug", traceback.format_exc()))
            pipe.send(("done", None))
    os._exit(0)  # the exit handlers are the parent's


class _Worker(Generic[Job]):
    job: Job

    def __init__(self, work: Callable[[Job], Iterable[object]], others: Iterable[Any]) -> None:
        # A fork starts in milliseconds and, unlike a spawn, does not run the user's script again.
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self.pipe, theirs = context.Pipe()
        inherited = [self.pipe, *others] if sys.platform == "linux" else []
        self.process = context.Process(target=_serve, args=(theirs, work, inherited), daemon=True)
        self.process.start()
        theirs.close()

    def give(self, job: Job) -> None:
        self.job, self.heard = job, time.monotonic()
        with suppress(ConnectionError):  # `listen` reports it
            self.pipe.send(job)

    def listen(self) -> tuple[str, Any]:
        try:
            if self.pipe.poll():
                message: tuple[str, Any] = self.pipe.recv()
                self.heard = time.monotonic()
                return message
        except (EOFError, OSError):
            return "lost", Unreadable("it crashed the decoder, or memory ran out; encode it again")
        if time.monotonic() - self.heard > PATIENCE:
            return "lost", Unreadable(f"it made the decoder hang for {PATIENCE:g} s; encode it again")
        return "beat", None

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def worker_count(ranks: int = 1) -> int:
    """For each of the `ranks` processes that share this machine."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, min(cores // ranks, MOST_WORKERS))


def isolated(
    work: Callable[[Job], Iterable[Result]], jobs: Iterable[Job], workers: int | None = None
) -> Generator[tuple[Job, Result | Unreadable], None, None]:
    """Everything that `work(job)` yields, as it comes. A job that fails ends with an `Unreadable`.

    A worker waits until its result is taken, so memory stays bounded.
    """
    waiting: Iterator[Job] = iter(jobs)
    busy: dict[Any, _Worker[Job]] = {}
    most = workers or worker_count()
    try:
        while True:
            while len(busy) < most and (job := next(waiting, None)) is not None:
                worker = _Worker(work, busy)
                busy[worker.pipe] = worker
                worker.give(job)
            if not busy:
                return
            wait(list(busy), timeout=PATIENCE / 20)
            for worker in list(busy.values()):
                kind, value = worker.listen()
                if kind == "bug":
                    raise RuntimeError(f"A decoding process failed on {worker.job}:\n{value}")
                if kind == "done" and (job := next(waiting, None)) is not None:
                    worker.give(job)
                elif kind in ("done", "lost"):
                    busy.pop(worker.pipe).stop()
                if kind in ("result", "lost"):
                    yield worker.job, value
    finally:
        for worker in busy.values():
            worker.stop()
