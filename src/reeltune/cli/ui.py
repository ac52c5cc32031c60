"""The `ui` command."""

import subprocess
import sys

import click

from reeltune.environment import child_environment


@click.command()
@click.option("--port", default=5000, show_default=True, help="MLflow's port, on loopback.")
def ui(port: int) -> None:
    """Serve the MLflow UI."""
    from reeltune.tracking.client import tracking_uri
    from reeltune.workspace.layout import Workspace

    store = ["--backend-store-uri", tracking_uri(Workspace.find())]
    address = ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    subprocess.run(
        [sys.executable, "-m", "mlflow", "server", *store, *address], env=child_environment(), check=False
    )
