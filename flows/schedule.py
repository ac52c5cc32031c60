"""The pipeline as a deployment that this process serves."""

import re
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from prefect import serve
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.types.entrypoint import EntrypointType
from pydantic import ValidationError

from reeltune.console import log
from reeltune.digests import digest
from reeltune.errors import UserError
from reeltune.flows import server
from reeltune.flows.pipeline import pipeline
from reeltune.processes import free_port, is_free, require_free
from reeltune.workspace.layout import Workspace


@dataclass(frozen=True)
class Timetable:
    """With neither `cron` nor `every`, runs start only on request."""

    cron: str | None = None
    every: timedelta | None = None
    timezone: str = "UTC"

    def schedules(self) -> list[Any]:
        try:
            if self.cron is not None:
                return [CronSchedule(cron=self.cron, timezone=self.timezone)]
            return [IntervalSchedule(interval=self.every, timezone=self.timezone)] if self.every else []
        except ValidationError as error:
            if error.errors()[0]["loc"] == ("cron",):
                raise UserError(
                    f"--cron: {self.cron!r} is no cron expression. '0 2 * * *' is each night at two."
                ) from None
            raise UserError(
                f"--timezone: {self.timezone} is unknown. Give one such as Europe/Paris."
            ) from None

    def __str__(self) -> str:
        if self.cron:
            return f"at `{self.cron}` ({self.timezone})"
        return f"every {self.every}" if self.every else "on request"


def default_name(ws: Workspace) -> str:
    """Two workspaces must not take each other's runs, even if their folders have one name."""
    return re.sub(r"[^\w.-]+", "-", ws.root.name) + f"-{digest(str(ws.root))[:6]}"


def serve_pipeline(
    ws: Workspace, name: str, timetable: Timetable, parameters: dict[str, Any], port: int | None
) -> None:
    """Run the deployment's flow runs until interrupted, which pauses its schedule."""
    deployment = RunnerDeployment.from_flow(
        pipeline,
        name=name,
        schedules=timetable.schedules(),
        paused=False,
        parameters={"workspace": str(ws.root), **parameters},
        # A run that comes due during a long training is dropped; the next one takes in its changes.
        concurrency_limit=ConcurrencyLimitConfig(
            limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW
        ),
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    with ExitStack() as stack:
        if server.configured_url():
            server.check_configured_server()
        else:
            port = port or (server.UI_PORT if is_free(server.UI_PORT) else free_port())
            require_free(port, "--port")
            log.info("Starting a Prefect server.")
            stack.enter_context(server.local_server(port, has_ui=True))
            stack.enter_context(server.using(port, port))
        log.info(
            "Deployment reeltune/%s runs %s. Prefect: %s\nCtrl-C pauses it.", name, timetable, server.ui_url()
        )
        serve(deployment, print_starting_message=False)
