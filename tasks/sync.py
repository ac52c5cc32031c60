"""Taking in the dataset, as a task."""

from pathlib import Path
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE

from reeltune.workspace.layout import Workspace
from reeltune.workspace.prepare import prepare


@task(cache_policy=NO_CACHE)
def sync(root: Path, overrides: dict[str, Any]) -> set[str]:
    return prepare(Workspace(root), overrides)
