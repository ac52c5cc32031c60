"""Prefect flows and deployments. Import them as `reeltune.flows`."""

from reeltune.environment import set_defaults

# Without a server Prefect starts a temporary one, and by default gives up on it after 20 seconds.
set_defaults({"PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "180"})
