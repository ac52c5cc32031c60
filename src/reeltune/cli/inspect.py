"""`reeltune inspect`."""

import json
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from reeltune.cli import options

if TYPE_CHECKING:
    from reeltune.data.findings import Findings

REPORT_NAME = "reeltune-report.html"
MOST_LINES = 40  # of each list in the terminal


@click.command()
@click.argument("data", type=click.Path(path_type=Path))
@options.model
@options.settings
@options.as_json
@click.option(
    "--frames", type=click.Path(path_type=Path), metavar="DIR", help="Write each sample as the VAE gets it."
)
@click.option(
    "--html",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help=f"The report.  [default: {REPORT_NAME}; none with --json]",
)
def inspect(
    data: Path,
    model: str | None,
    settings: dict[str, Any],
    as_json: bool,
    frames: Path | None,
    html: Path | None,
) -> None:
    """Say what will happen to each clip in DATA, and why."""
    from reeltune.data.inspection import examine

    if html is None and not as_json:
        html = _default_report(data)
    findings = examine(data, settings | ({"model.name": model} if model else {}), frames, html)
    if as_json:
        _print_json(findings, frames)
        return
    _print_tables(findings)
    for title, path in (("Report", html), ("Frames", frames)):
        if path:
            click.echo(f"{title}: {click.format_filename(path)}")


def _default_report(data: Path) -> Path:
    """Here, unless that is inside the dataset or cannot be written."""
    if Path.cwd().is_relative_to(data.expanduser().resolve()) or not os.access(Path.cwd(), os.W_OK):
        return Path(tempfile.mkdtemp(prefix="reeltune-")) / REPORT_NAME
    return Path(REPORT_NAME)


def _print_json(findings: "Findings", frames: Path | None) -> None:
    """A clip to a line, so that the whole document is never in memory."""
    from reeltune.data.inspection import clip_document, overview

    click.echo(json.dumps(overview(findings)).removesuffix("}") + ', "clips": [', nl=False)
    for number, fate in enumerate(findings.fates):
        click.echo(
            ("," if number else "") + "\n" + json.dumps(clip_document(findings, fate, frames)), nl=False
        )
    click.echo("\n]}")


def _print_tables(findings: "Findings") -> None:
    from rich.console import Console
    from rich.table import Column, Table

    from reeltune.console import printable
    from reeltune.data.inspection import overview

    console = Console(markup=False, emoji=False, highlight=False)

    def table(columns: list[str], rows: list[list[str]], total: int) -> None:
        if not rows:
            return
        grid = Table(*(Column(name, overflow="fold") for name in columns), box=None, pad_edge=False)
        for row in rows:
            grid.add_row(*map(printable, row))
        console.print(grid)
        console.print(
            f"… and {total - len(rows):,} more, in the report and in --json\n" if total > len(rows) else ""
        )

    usable = [
        [
            fate.path,
            _size(fate.samples[0].bucket),
            str(len(fate.samples)),
            fate.samples[0].split,
            _start_of(fate.captions),
        ]
        for fate in findings.usable[:MOST_LINES]
    ]
    table(["Clip", "Bucket", "Samples", "Split", "Caption"], usable, len(findings.usable))
    set_aside = [[fate.path, str(fate.reason)] for fate in findings.set_aside[:MOST_LINES]]
    table(["Set aside", "Why"], set_aside, len(findings.set_aside))
    buckets = [
        [_size(bucket), str(train), str(val), f"{loss:.0%}"] for bucket, train, val, loss in findings.buckets
    ]
    table(["Frames × height × width", "Training", "Validation", "Crop loss"], buckets, len(buckets))
    found = overview(findings)
    for warning in found["warnings"]:
        console.print(warning, style="yellow", soft_wrap=True)
    console.print(f"{found['summary']}.", soft_wrap=True)
    if found["stops"]:
        console.print(f"A run would stop: {found['stops']}", style="red", soft_wrap=True)


def _size(bucket: tuple[int, int, int]) -> str:
    return "×".join(map(str, bucket))


def _start_of(captions: list[str]) -> str:
    text = " ".join(captions[0].split()) if captions else ""
    return (text if len(text) <= 60 else f"{text[:59]}…") + (
        f" (+{len(captions) - 1})" if captions[1:] else ""
    )
