"""One rank of a job."""

import logging
import os
import pkgutil
import sys
import threading
import traceback
from datetime import timedelta
from pathlib import Path

from reeltune.config.settings import parse
from reeltune.console import log, show_log, terminal
from reeltune.errors import UserError, explained_storage_errors
from reeltune.launch import relax_collector
from reeltune.training.ranks.job import Ending, Job
from reeltune.workspace.layout import Workspace

COLLECTIVE_TIMEOUT = timedelta(hours=2)  # ranks wait while the first writes a checkpoint or makes videos


def run(job: Job, rank: int) -> object:
    import torch

    if torch.cuda.is_available():
        if job.call.processes > (present := torch.cuda.device_count()):
            raise UserError(f"train.processes is {job.call.processes}, but this machine has {present} GPUs.")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if job.call.is_collective:
        torch.distributed.init_process_group(
            "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo",
            init_method=f"file://{job.folder / 'rendezvous'}",
            rank=rank,
            world_size=job.size,
            timeout=COLLECTIVE_TIMEOUT,
        )
    ws = Workspace(job.call.root)
    ws.settings = parse(job.call.settings, "params.yaml")
    result = pkgutil.resolve_name(job.call.function)(ws, *job.call.arguments[rank])
    if job.call.is_collective:
        torch.distributed.barrier()  # a rank that left early would break the others' connections
    return result


def _die_with_the_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the launcher's end of the pipe closes
    os._exit(1)


def _open_log(job: Job, rank: int) -> None:
    """The first rank speaks for all; the others only warn."""
    show_log()
    for path in job.call.log_files:
        log.addHandler(logging.FileHandler(path, encoding="utf-8", errors="backslashreplace"))
    if rank:
        log.setLevel(logging.WARNING)
        terminal.is_interactive = False


def main() -> None:
    threading.Thread(target=_die_with_the_launcher, daemon=True).start()
    relax_collector()
    job, rank = Job.read(Path(sys.argv[1])), int(os.environ["RANK"])
    _open_log(job, rank)
    try:
        with explained_storage_errors(job.call.root):
            ending = Ending(kind="returned", value=run(job, rank))
    except UserError as error:
        ending = Ending(kind="refused", value=str(error))
    except KeyboardInterrupt:
        ending = Ending(kind="died", value="was interrupted.")
    except Exception:
        ending = Ending(kind="raised", value=f"failed:\n{traceback.format_exc().rstrip()}")
    job.end(rank, ending)


if __name__ == "__main__":
    main()
