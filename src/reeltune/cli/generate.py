"""The `generate` command."""

import re
from pathlib import Path
from typing import Any

import click


def _parse_size(context: click.Context, option: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"\[?(\d+)\s*[x×,]\s*(\d+)\s*[x×,]\s*(\d+)]?", text.strip().lower())):
        raise click.BadParameter("give frames × height × width, such as 49x512x768")
    return [int(side) for side in match.groups()]


@click.command()
@click.argument("prompt")
@click.option("--output", "-o", required=True, type=click.Path(path_type=Path), help="The mp4 to write.")
@click.option("--image", metavar="FILE", help="The first frame (i2v), or the reference image (pose).")
@click.option("--control", metavar="FILE", help="The video whose pose or motion is followed.")
@click.option("--version", metavar="V", help="A registered version: a number, or an alias such as champion.")
@click.option("--weights", metavar="DIR", help="A model folder, such as a checkpoint's.")
@click.option("--negative-prompt", help="What guidance steers away from.")
@click.option("--guidance", type=float, help="Classifier-free guidance; 1 switches it off.")
@click.option("--steps", type=int, help="Sampling steps.")
@click.option("--seed", type=int, help="Seeds the sampling noise.")
@click.option("--size", metavar="FxHxW", callback=_parse_size, help="Frames × height × width.")
@click.option("--lora-strength", type=float, help="Scales the LoRA; 0 switches it off.")
def generate(prompt: str, output: Path, **options: Any) -> None:
    """Make a video with the trained model. Defaults are the `decode` settings."""
    from reeltune.sampling.single import generate_video
    from reeltune.workspace.layout import Workspace

    files = {name: options.pop(name) for name in ("image", "control", "version", "weights")}
    settings = {f"decode.{key}": value for key, value in options.items() if value is not None}
    click.echo(generate_video(Workspace.find(), prompt, output, settings, **files))
