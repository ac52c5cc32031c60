"""Commands about past runs: comparing, promoting, restoring and clearing up after them."""

import json
import shlex
import sys
from typing import Any

import click

from reeltune.cli import options


@click.command()
@click.argument("runs", nargs=-1)
@click.option(
    "--last", default=4, show_default=True, type=click.IntRange(1), help="How many, if none is named."
)
@options.as_json
def compare(runs: tuple[str, ...], last: int, as_json: bool) -> None:
    """Show the differing settings and the losses of runs.

    Each of RUNS is a run's id or name, or a model's version or alias.
    """
    from reeltune.tracking import comparison
    from reeltune.workspace.layout import Workspace

    compared = comparison.compare(Workspace.find(), runs, last)
    if as_json:
        click.echo(json.dumps(compared, indent=2))
    else:
        print_comparison(compared)


def print_comparison(compared: dict[str, Any]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    from reeltune.console import printable

    runs = compared["runs"]
    headers = ["run", *(run["run_id"][:8] for run in runs)]
    table = Table(*(Column(header, overflow="fold") for header in headers), box=box.SIMPLE, show_edge=False)
    table.add_row("name", *(printable(run["name"]) for run in runs))
    table.add_row("status", *(run["status"].lower() for run in runs))
    versions = [printable(run["version"] or "-") + " (champion)" * run["is_champion"] for run in runs]
    table.add_row("version", *versions, end_section=True)
    for key in runs[0]["settings"]:
        table.add_row(printable(key), *(printable(run["settings"][key] or "-")[:120] for run in runs))
    table.add_section()
    for name in dict.fromkeys(name for run in runs for name in run["losses"]):
        losses = [run["losses"].get(name) for run in runs]
        table.add_row(name, *("-" if loss is None else f"{loss:.5g}" for loss in losses))
    width = None if sys.stdout.isatty() else 10_000
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)
    if not compared["same_validation"]:
        click.echo(
            "\nThese runs were validated on different samples or noise, so their losses do not compare."
        )


@click.command()
@click.argument("version")
def promote(version: str) -> None:
    """Make a registered version the champion, as for a rollback."""
    from reeltune.tracking import registry
    from reeltune.workspace.layout import Workspace

    number, former = registry.promote(Workspace.find(), version)
    instead = f", in place of version {former}" if former not in (None, number) else ""
    click.echo(f"Version {number} is the champion{instead}.")


@click.command()
@click.argument("run")
def restore(run: str) -> None:
    """Bring back a run's clips, latents, settings and model.

    RUN is a run's id or name, or a model's version or alias.
    """
    from reeltune.console import printable
    from reeltune.tracking import restore as restoring
    from reeltune.workspace.layout import Workspace

    ws = Workspace.find()
    source = ws.settings.data.source
    restored = restoring.restore(ws, run)
    click.echo(
        f"Restored {printable(restored.info.run_name)}. Its clips are in data/raw, and stay as they are."
    )
    if source:
        click.echo(f"To follow your dataset again: reeltune run -S {shlex.quote(f'data.source={source}')}")


@click.command()
@click.option("--yes", is_flag=True, help="Delete it.")
def gc(yes: bool) -> None:
    """Show the disk space that no workspace or registered model needs."""
    from rich.filesize import decimal

    from reeltune.tracking.garbage import find_garbage
    from reeltune.workspace.layout import Workspace

    with find_garbage(Workspace.find()) as heaps:
        sized = [(heap, heap.size) for heap in heaps if heap.paths]
        for heap, size in sized:
            click.echo(f"{decimal(size):>10}  {heap.kind} ({len(heap.paths)})")
            if yes:
                heap.delete()
    total = decimal(sum(size for _, size in sized))
    outcome = f"Freed {total}." if yes else f"`reeltune gc --yes` frees {total}."
    click.echo(outcome if sized else "There is nothing to free.")
