"""When a task is worth another try."""

from typing import Any, ParamSpec, TypeVar

from prefect import State, Task
from prefect.runtime import deployment

from reeltune.errors import Unreachable

P = ParamSpec("P")
R = TypeVar("R")

SECONDS_BEFORE_RETRIES = [30.0, 120.0, 600.0]


def _is_transient(task: object, task_run: object, state: State[Any]) -> bool:
    return isinstance(state.data, Unreachable)


def patient(task: Task[P, R]) -> Task[P, R]:
    """`task`, retried while a server does not answer. Someone at a terminal is told at once instead."""
    if not deployment.id:
        return task
    delays = SECONDS_BEFORE_RETRIES
    return task.with_options(
        retries=len(delays), retry_delay_seconds=delays, retry_condition_fn=_is_transient
    )
