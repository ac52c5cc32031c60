"""Running a function in `train.processes` processes on each of `train.nodes` machines. Imports no torch.

The function is defined at the top of a module. Its arguments and its result travel as JSON.
With one process it is simply called.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from reeltune.training.ranks.job import Job
from reeltune.training.ranks.nodes import lead
from reeltune.workspace.layout import Workspace

T = TypeVar("T")
R = TypeVar("R")


def rank_count(ws: Workspace) -> int:
    return ws.settings.train.processes * ws.settings.train.nodes


def spread(ws: Workspace, work: Callable[[Workspace, list[T]], R], items: Sequence[T]) -> list[R]:
    """Deal `items` out, and call `work(ws, share)` for each share, on a device of its own."""
    count = min(rank_count(ws), len(items))
    shares = [list(items[rank::count]) for rank in range(count)]
    if count <= 1:
        return [work(ws, share) for share in shares]
    return lead(Job.post(ws, work, [[share] for share in shares], is_collective=False))


def together(ws: Workspace, work: Callable[..., R], *arguments: Any) -> list[R]:
    """Call `work(ws, *arguments)` on every rank, with torch.distributed set up between them."""
    if rank_count(ws) == 1:
        return [work(ws, *arguments)]
    return lead(Job.post(ws, work, [list(arguments)] * rank_count(ws), is_collective=True))
