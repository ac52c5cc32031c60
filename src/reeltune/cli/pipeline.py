"""Commands that make a workspace and run its pipeline."""

import json
import os
import shlex
import sys
from pathlib import Path
from typing import Any

import click

from reeltune import api
from reeltune.cli import options
from reeltune.environment import set_defaults
from reeltune.errors import UserError
from reeltune.stamps import STAGES

# The stages write to the terminal themselves; Prefect keeps its copy of the log for its UI.
QUIET_PREFECT = {
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    "PREFECT_SERVER_LOGGING_LEVEL": "CRITICAL",
}


def demo_settings() -> dict[str, Any]:
    from reeltune.data.balls import PROMPTS

    # This seed holds out six clips, no two with the same caption.
    return {"decode.prompts": PROMPTS, "data.val_fraction": 0.15, "data.split_seed": 7}


@click.command()
@click.argument("directory", default="reeltune-demo", type=click.Path(path_type=Path))
@options.model
@options.settings
def demo(directory: Path, model: str | None, settings: dict[str, Any]) -> None:
    """Train the starter model on built-in clips."""
    from reeltune.data.balls import write_balls

    if not (directory / "params.yaml").exists():
        if not (directory / "clips").exists():
            write_balls(directory / "clips", controls=settings.get("model.task") == "pose")
        api.init(directory, directory / "clips", model=model, settings=demo_settings() | settings)
    set_defaults(QUIET_PREFECT)
    _print_outcome(api.run(directory, settings=settings | ({"model.name": model} if model else {})))
    click.echo(f"\nVideos:  {directory / 'outputs/videos'}")
    click.echo(f"Curves:  cd {shlex.quote(str(directory))} && reeltune ui")


@click.command()
@click.argument("directory", type=click.Path(path_type=Path))
@click.option(
    "--data", required=True, metavar="DATA", help="The folder (or s3:// prefix) of captioned clips."
)
@options.model
@options.settings
def init(directory: Path, data: str, model: str | None, settings: dict[str, Any]) -> None:
    """Make a workspace: git, DVC, params.yaml and dvc.yaml."""
    api.init(directory, data, model=model, settings=settings)
    click.echo(f"Settings: {directory / 'params.yaml'}")
    click.echo(f"Next:     cd {shlex.quote(str(directory))} && reeltune run")


@click.command()
def sync() -> None:
    """Take in changes to the dataset."""
    api.sync()
    click.echo("The workspace is in step with its dataset.")


@click.command()
@click.option("--until", type=click.Choice(STAGES), metavar="STAGE", help="Stop after this stage.")
@options.settings
@options.as_json
def run(until: str | None, settings: dict[str, Any], as_json: bool) -> None:
    """Sync, then run whatever is out of date. -S edits params.yaml."""
    set_defaults(QUIET_PREFECT)
    outcome = api.run(until=until, settings=settings)
    if as_json:
        click.echo(json.dumps(outcome, indent=2))
    else:
        _print_outcome(outcome)


@click.command()
@click.argument("name", metavar="STAGE", type=click.Choice(STAGES))
def stage(name: str) -> None:
    """Run one stage, as dvc.yaml does."""
    from reeltune.stages import run_stage
    from reeltune.workspace.layout import Workspace
    from reeltune.workspace.reports import UNDER_FLOW, report_path

    ws = Workspace.find()
    try:
        run_stage(ws, name)
    except UserError:
        if UNDER_FLOW in os.environ and report_path(ws, name).exists():
            sys.exit(2)
        raise


def _print_outcome(outcome: dict[str, Any]) -> None:
    ran = {name: stage for name, stage in outcome["stages"].items() if stage["status"] == "ran"}
    timings = ", ".join(f"{name} {stage['seconds']:.0f} s" for name, stage in ran.items())
    click.echo(f"Ran {timings}." if ran else "Everything is up to date.")
    if outcome["run_id"]:
        click.echo(f"MLflow run: {outcome['run_id']}")
