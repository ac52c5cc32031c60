"""Starting and watching one machine's ranks. The stage's machine leads a job; the others follow."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from reeltune.console import log
from reeltune.errors import StageFailed, UserError
from reeltune.training.ranks.job import Ending, Job, jobs_folder
from reeltune.training.stopping import stop_requests
from reeltune.workspace.layout import Workspace

SECONDS_BETWEEN_LOOKS = 0.1
SECONDS_TO_JOIN = 600
SECONDS_OF_GRACE = 5  # for the other ranks to end by themselves once one has failed
CAUSES_FIRST = ["refused", "died", "raised"]  # the survivors of a dead rank raise errors of their own


def lead(job: Job) -> list[Any]:
    """Run the job as node 0, and return each rank's result."""
    try:
        _await_nodes(job)
        with stop_requests() as should_stop, _ranks(job, 0, should_stop) as tend:
            endings = _await_endings(job, tend)
    finally:
        shutil.rmtree(job.folder, ignore_errors=True)
    failures = [(CAUSES_FIRST.index(e.kind), rank) for rank, e in endings.items() if e.kind != "returned"]
    if not failures:
        return [endings[rank].value for rank in range(job.size)]
    if should_stop():
        raise UserError("Stopped. Finished work is kept; `reeltune run` continues.")
    _, rank = min(failures)
    if endings[rank].kind == "refused":
        raise UserError(endings[rank].value)
    raise StageFailed(
        f"Rank {rank} of {job.size} {endings[rank].value}\n"
        "The other ranks were stopped. Finished work is kept; `reeltune run` continues."
    )


def follow(ws: Workspace) -> None:
    """Lend this machine to every job that the workspace posts, until told to stop."""
    log.info("Waiting for work from `reeltune run` in %s. Ctrl-C leaves.", ws.home)
    with stop_requests() as should_stop:
        while not should_stop():
            for pulse in jobs_folder(ws).glob("*/node-0"):
                with suppress(FileNotFoundError, UserError):  # the leader removes a job when it ends
                    _serve(Job.read(pulse.parent), should_stop)
            time.sleep(5 * SECONDS_BETWEEN_LOOKS)


def _serve(job: Job, should_stop: Callable[[], bool]) -> None:
    if job.is_alive(0) and (node := next(filter(job.claim, job.nodes), None)):
        log.info("Running ranks %s of %d.", ", ".join(map(str, job.ranks_on(node))), job.size)
        with _ranks(job, node, should_stop) as tend:
            while job.is_alive(0):
                tend()


def _await_nodes(job: Job) -> None:
    deadline = time.monotonic() + SECONDS_TO_JOIN
    remedy = "Run `reeltune join` in this workspace on each other machine"
    if len(job.nodes) > 1:
        log.info("Waiting for %d machines in all. %s.", len(job.nodes), remedy)
    while not all(map(job.is_alive, job.nodes)):
        if time.monotonic() > deadline:
            joined = sum(map(job.is_alive, job.nodes))
            raise UserError(f"train.nodes: only {joined} of {len(job.nodes)} machines came. {remedy}.")
        job.show_life(0)
        time.sleep(SECONDS_BETWEEN_LOOKS)


def _await_endings(job: Job, tend: Callable[[], None]) -> dict[int, Ending]:
    endings: dict[int, Ending] = {}
    deadline = float("inf")
    while len(endings) < job.size and time.monotonic() < deadline:
        tend()
        endings |= {rank: job.ending(rank) for rank in job.ended() - endings.keys()}
        for node in job.nodes[1:]:
            if not job.is_alive(node):
                lost = Ending(kind="died", value=f"was lost: its machine, node {node}, has gone silent.")
                endings = dict.fromkeys(job.ranks_on(node), lost) | endings
        if any(ending.kind != "returned" for ending in endings.values()):
            deadline = min(deadline, time.monotonic() + SECONDS_OF_GRACE)
    return endings


@contextmanager
def _ranks(job: Job, node: int, should_stop: Callable[[], bool]) -> Iterator[Callable[[], None]]:
    """Start this machine's ranks, and yield a function to call over and over while they run."""
    processes = {rank: _start(job, rank) for rank in job.ranks_on(node)}
    running, untold = dict(processes), list(processes.values())

    def tend() -> None:
        job.show_life(node)
        while should_stop() and untold:
            untold.pop().terminate()
        for rank in [rank for rank, process in running.items() if process.poll() is not None]:
            code = running.pop(rank).returncode
            if rank not in job.ended():
                job.end(rank, Ending(kind="died", value=_describe_exit(code)))
        time.sleep(SECONDS_BETWEEN_LOOKS)

    try:
        yield tend
    finally:
        for process in processes.values():
            with process:
                process.kill()


def _start(job: Job, rank: int) -> subprocess.Popen[bytes]:
    processes = job.call.processes
    defaults = {
        "OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // processes, 1)),
        "MASTER_ADDR": "unused",  # ranks meet through a file, but accelerate insists on it
        "TORCH_CPP_LOG_LEVEL": "ERROR",  # DDP would advise a setting that breaks models with experts
    }
    if len(job.nodes) == 1:  # nothing needs to listen beyond this machine
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        defaults |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    place = {
        "RANK": rank,
        "WORLD_SIZE": job.size,
        "LOCAL_RANK": rank % processes,
        "LOCAL_WORLD_SIZE": processes,
    }
    environment = {**defaults, **os.environ, **job.call.environment, **{k: str(v) for k, v in place.items()}}
    command = [sys.executable, "-m", "reeltune.training.ranks", str(job.folder)]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE)


def _describe_exit(code: int) -> str:
    how = f"was ended by a signal ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
    hint = " The usual cause is that the machine ran out of memory." if code == -9 else ""
    return f"on {socket.gethostname()} {how}.{hint}"
