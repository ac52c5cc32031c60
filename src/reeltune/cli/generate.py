"""The `generate` command."""

import re
from pathlib import Path
from typing import Any

import click

from reeltune import api


def _parse_size(context: click.Context, option: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    if len(sides := re.findall(r"\d+", text)) != 3:
        raise click.BadParameter("give frames × height × width, such as 49x512x768")
    return [int(side) for side in sides]


@click.command()
@click.argument("prompt")
@click.option("--output", "-o", required=True, type=click.Path(path_type=Path), help="The mp4 to write.")
@click.option("--negative-prompt", help="What guidance steers away from.")
@click.option("--guidance", type=float, help="Classifier-free guidance; 1 switches it off.")
@click.option("--steps", type=int, help="Sampling steps.")
@click.option("--seed", type=int, help="Seeds the sampling noise.")
@click.option("--size", metavar="FxHxW", callback=_parse_size, help="Frames × height × width.")
@click.option("--lora-strength", type=float, help="Scales the adapter; 0 is the base model.")
def generate(prompt: str, output: Path, **decode: Any) -> None:
    """Make a video with the trained model. Defaults are the `decode` settings."""
    settings = {f"decode.{key}": value for key, value in decode.items() if value is not None}
    click.echo(api.generate(prompt, output, settings=settings))
