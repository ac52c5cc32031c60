"""The `join` command."""

import click


@click.command()
def join() -> None:
    """Lend this machine to the workspace's runs, as one of train.nodes."""
    from reeltune.training.ranks.nodes import follow
    from reeltune.workspace.layout import Workspace

    follow(Workspace.find())
