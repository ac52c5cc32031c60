"""Taking in the dataset and pushing the results, as tasks."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE

from reeltune.console import log
from reeltune.workspace import remote
from reeltune.workspace.layout import Workspace
from reeltune.workspace.prepare import prepare


@task(cache_policy=NO_CACHE)
def sync(root: Path, overrides: dict[str, Any]) -> set[str]:
    with _log_in_prefect():
        return prepare(Workspace(root), overrides)


@task(cache_policy=NO_CACHE)
def push(root: Path) -> None:
    with _log_in_prefect():
        log.info("push: %s", remote.push(Workspace(root)))


class _Relay(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        get_run_logger().log(record.levelno, "%s", record.getMessage())


@contextmanager
def _log_in_prefect() -> Iterator[None]:
    relay, level = _Relay(), log.level
    log.addHandler(relay)
    log.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(relay)
        log.setLevel(level)
