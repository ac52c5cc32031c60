"""A Prefect server on loopback, for when none is configured.

Prefect's own temporary server would outlive a killed run, and would die of a Ctrl-C before recording it.
"""

import atexit
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from filelock import FileLock
from prefect import settings

from reeltune.errors import Unreachable, UserError
from reeltune.processes import LOOPBACK, Server, free_port, serving
from reeltune.workspace.remote import without_logins

UI_PORT = 4200


def configured_url() -> str | None:
    return settings.get_current_settings().api.url


def ui_url() -> str | None:
    return without_logins(str(settings.get_current_settings().ui_url)) if configured_url() else None


@contextmanager
def local_server(port: int, *, has_ui: bool) -> Iterator[Server]:
    """A server on the database in `PREFECT_HOME`. Only one with a UI runs the scheduler."""
    home = settings.get_current_settings().home
    module = ["uvicorn", "--factory", "prefect.server.api.server:create_app", "--no-access-log"]
    arguments = [*module, "--host", LOOPBACK, "--port", str(port), "--timeout-graceful-shutdown", "5"]
    variables = {"PREFECT_HOME": str(home), "PREFECT_SERVER_UI_ENABLED": str(has_ui)}
    if has_ui:
        variables["PREFECT_SERVER_UI_API_URL"] = "/api"
        variables["PREFECT_SERVER_UI_STATIC_DIRECTORY"] = str(home / "ui")  # not inside the installed package
    else:
        variables["PREFECT__SERVER_EPHEMERAL"] = "1"
    log = home / f"reeltune-{port if has_ui else 'run'}.log"
    with ExitStack() as stack:
        with FileLock(home / "reeltune.lock"):  # two servers must not create the database together
            health = f"http://{LOOPBACK}:{port}/api/health"
            server = stack.enter_context(serving("Prefect", arguments, health, log, variables))
            server.wait_until_ready()
        yield server


@contextmanager
def using(port: int, ui_port: int) -> Iterator[None]:
    api, ui = f"http://{LOOPBACK}:{port}/api", f"http://{LOOPBACK}:{ui_port}"
    with settings.temporary_settings({settings.PREFECT_API_URL: api, settings.PREFECT_UI_URL: ui}):
        yield


@contextmanager
def connected() -> Iterator[None]:
    """Flows in the block report to the configured server, or to one that lasts as long as this process."""
    if configured_url():
        check_configured_server()
        yield
    else:
        with using(_private_port(), UI_PORT):
            yield


def start_if_needed() -> None:
    """Have the server that `connected` will use ready."""
    if not configured_url():
        _private_port()


@cache
def _private_port() -> int:
    port, stack = free_port(), ExitStack()
    stack.enter_context(local_server(port, has_ui=False))
    stack.callback(_flush)
    atexit.register(stack.close)
    return port


def _flush() -> None:
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=10)
    EventsWorker.drain_all(timeout=10)


def check_configured_server() -> None:
    import httpx
    from prefect.client.orchestration import get_client

    url = without_logins(str(configured_url()))
    try:
        with get_client(sync_client=True) as client:
            client.api_version()
    except httpx.HTTPStatusError as error:
        is_login = error.response.status_code in (401, 403)
        remedy = "Set PREFECT_API_AUTH_STRING to user:password." if is_login else "It should end in /api."
        raise UserError(f"PREFECT_API_URL: {url} answers {error.response.status_code}. {remedy}") from None
    except (httpx.HTTPError, RuntimeError):
        raise Unreachable(
            f"PREFECT_API_URL: the server at {url} does not answer. Start it, or unset the variable "
            "to run without it."
        ) from None
