"""The `check` command."""

from datetime import timedelta
from typing import Any

import click

from reeltune.cli import options


@click.command()
@options.settings
@options.as_json
def check(settings: dict[str, Any], as_json: bool) -> None:
    """Try a step and a decode, and estimate memory, disk and time. -S edits params.yaml."""
    from reeltune.console import log
    from reeltune.errors import explained_storage_errors
    from reeltune.workspace import dvc
    from reeltune.workspace.create import anchored
    from reeltune.workspace.layout import Workspace
    from reeltune.workspace.lock import hold
    from reeltune.workspace.prepare import prepare

    with hold(ws := Workspace.find()), explained_storage_errors(ws.root):
        prepare(ws, {key: anchored(key, value, ws.root) for key, value in settings.items()})
        dvc.call(ws.root, "repro", "bucket")

        from reeltune.stages.check import check as rehearse

        expected = rehearse(ws)
    if as_json:
        click.echo(expected.model_dump_json(indent=2))
        return
    click.echo(
        f"Memory  {_size(expected.training_memory_bytes)} to train and "
        f"{_size(expected.decoding_memory_bytes)} to decode, of {_size(expected.memory_bytes)}\n"
        f"Disk    {_size(expected.cache_bytes)} more for the caches and {_size(expected.checkpoint_bytes)} "
        f"for checkpoints and the model, of {_size(expected.free_disk_bytes)} free\n"
        f"Time    about {_time(expected.encoding_seconds)} to encode and {_time(expected.training_seconds)} "
        f"to train, at {expected.step_seconds:.2f} s a step"
    )
    for warning in expected.warnings:
        log.warning("%s", warning)
    if not expected.warnings:
        click.echo("The run should fit. Next: reeltune run")


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def _time(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
