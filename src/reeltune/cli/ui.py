"""The `ui` command."""

import time
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from reeltune.processes import Server

PORT = click.IntRange(1, 65535)


@click.command()
@click.option("--port", default=5000, show_default=True, type=PORT, help="MLflow's port, on loopback.")
@click.option("--prefect-port", default=4200, show_default=True, type=PORT, help="Prefect's port, likewise.")
def ui(port: int, prefect_port: int) -> None:
    """Serve the MLflow and Prefect UIs, until Ctrl-C."""
    from reeltune.processes import stop_on_sigterm

    stop_on_sigterm()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        servers = _start(stack, port, prefect_port)
        if servers:
            click.echo("Ctrl-C stops.", err=True)
        while servers:
            time.sleep(1)
            for server in servers:
                server.check()


def _start(stack: ExitStack, port: int, prefect_port: int) -> "list[Server]":
    """A shared server, or the Prefect server of `reeltune schedule`, is pointed to and not started again."""
    from reeltune.errors import UserError
    from reeltune.flows import server as prefect
    from reeltune.processes import LOOPBACK, answers, require_free
    from reeltune.tracking import server as mlflow
    from reeltune.tracking.client import server_url
    from reeltune.workspace.layout import Workspace

    ws, servers = Workspace.find(), []
    mlflow_url, prefect_url = server_url(), prefect.ui_url()
    local_prefect = f"http://{LOOPBACK}:{prefect_port}"
    if not mlflow_url:
        require_free(port, "--port")
    if not prefect_url and answers(f"{local_prefect}/api/admin/version"):
        prefect_url = local_prefect
    if not prefect_url:
        require_free(prefect_port, "--prefect-port")
        if port == prefect_port and not mlflow_url:
            raise UserError("--port and --prefect-port must differ.")

    if not mlflow_url:
        servers.append(stack.enter_context(mlflow.local_server(ws, port)))
    if not prefect_url:
        servers.append(stack.enter_context(prefect.local_server(prefect_port, has_ui=True)))
    for server in servers:
        server.wait_until_ready()
    click.echo(f"MLflow:  {mlflow_url or f'http://{LOOPBACK}:{port}'}{mlflow.experiment_page(ws)}")
    click.echo(f"Prefect: {prefect_url or local_prefect}")
    return servers
