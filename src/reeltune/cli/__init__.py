"""The `reeltune` command. Commands import what they need when they run, so that `--help` is instant."""

import importlib
import pkgutil
import sys
from pathlib import Path

import click

from reeltune.environment import QUIET_LIBRARIES, set_defaults
from reeltune.errors import StageFailed, UserError, explained_storage_errors
from reeltune.launch import relax_collector


def _commands() -> list[click.Command]:
    modules = [
        importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    ]
    return [
        value for module in modules for value in vars(module).values() if isinstance(value, click.Command)
    ]


@click.group(commands=_commands(), context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="reeltune")
def cli() -> None:
    """Turn a folder of captioned clips into a fine-tuned video diffusion model."""
    from reeltune.console import show_log

    set_defaults(QUIET_LIBRARIES)
    show_log()


def main() -> None:
    relax_collector()
    try:
        with explained_storage_errors(Path.cwd()):
            cli()
    except (UserError, StageFailed) as error:
        from reeltune.console import printable

        click.echo(f"Error: {printable(str(error))}", err=True)
        sys.exit(2 if isinstance(error, UserError) else 1)
