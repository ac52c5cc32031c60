"""Commands that run the pipeline many times: on a schedule, or over a grid of settings."""

import json
import re
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import click

from reeltune.cli import options
from reeltune.cli.pipeline import QUIET_PREFECT
from reeltune.environment import set_defaults
from reeltune.errors import StageFailed, UserError
from reeltune.stamps import STAGES

UNITS = {"": "seconds", "s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def _parse_interval(context: click.Context, option: click.Parameter, text: str | None) -> timedelta | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"([1-9]\d{0,5})([smhd]?)", text.strip())):
        raise click.BadParameter("give a number and s, m, h or d, such as 90m")
    return timedelta(**{UNITS[found[2]]: int(found[1])})


@click.command()
@click.option("--cron", help="When to run, such as '0 2 * * *'.")
@click.option("--interval", callback=_parse_interval, help="How often to run, such as 6h.")
@click.option("--timezone", default="UTC", show_default=True, help="The zone of --cron.")
@click.option("--name", help="The deployment's name.  [default: after the workspace]")
@click.option("--port", type=click.IntRange(1, 65535), help="For the local Prefect server.  [default: 4200]")
@click.option("--until", type=click.Choice(STAGES), metavar="STAGE", help="Stop each run after this stage.")
@options.settings
def schedule(
    cron: str | None,
    interval: timedelta | None,
    timezone: str,
    name: str | None,
    port: int | None,
    until: str | None,
    settings: dict[str, Any],
) -> None:
    """Serve the pipeline as a Prefect deployment, until Ctrl-C.

    Without --cron or --interval, runs start on request, from Prefect's UI or API.
    """
    from reeltune.processes import stop_on_sigterm
    from reeltune.workspace.create import anchored
    from reeltune.workspace.layout import Workspace

    if cron is not None and interval:
        raise UserError("Give --cron or --interval, not both.")
    if name is not None and not re.fullmatch(r"\w[\w. -]*", name):
        raise UserError(f"--name: {name!r} may hold only letters, digits, spaces and . _ -")
    ws = Workspace.find()
    settings = {key: anchored(key, value, ws.root) for key, value in settings.items()}
    ws.with_overrides(settings)  # a mistake shows now, not at night

    from reeltune.flows.schedule import Timetable, default_name, serve_pipeline

    stop_on_sigterm()
    parameters = {"until": until, "settings": settings}
    with suppress(KeyboardInterrupt):
        serve_pipeline(ws, name or default_name(ws), Timetable(cron, interval, timezone), parameters, port)


@click.command()
@click.argument("axes", metavar="KEY=[A,B,...]...", nargs=-1, required=True)
@options.as_json
def sweep(axes: tuple[str, ...], as_json: bool) -> None:
    """Train every combination of settings, over one cache.

    For example: reeltune sweep 'train.lr=[1e-4,3e-4]' 'seed=[0,1]'
    """
    from reeltune.cli.runs import print_comparison
    from reeltune.workspace.layout import Workspace

    ws = Workspace.find()
    grid = _parse_grid(axes, ws.root)
    set_defaults(QUIET_PREFECT)

    from reeltune.flows import sweep as sweeping
    from reeltune.flows.server import connected
    from reeltune.tracking.comparison import compare

    sweeping.combinations(ws, grid)
    with connected():
        trials = sweeping.sweep(grid, str(ws.root))
    finished = [trial["run_id"] for trial in trials if trial["run_id"]]
    if as_json:
        click.echo(json.dumps({"trials": trials}, indent=2))
    elif finished:
        print_comparison(compare(ws, finished, len(finished)))
    if failed := len(trials) - len(finished):
        raise StageFailed(f"{failed} of {len(trials)} combinations failed; the reasons are above.")


def _parse_grid(axes: tuple[str, ...], root: Path) -> dict[str, list[Any]]:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    from reeltune.workspace.create import anchored

    grid = {}
    for axis in axes:
        key, _, text = (part.strip() for part in axis.partition("="))
        values = None
        with suppress(YAMLError):
            values = YAML(typ="safe").load(text)
        if not isinstance(values, list) or not values:
            raise UserError(f"{axis}: expected a key and a list of values, such as 'train.lr=[1e-4,3e-4]'.")
        grid[key] = [anchored(key, value, root) for value in values]
    return grid
