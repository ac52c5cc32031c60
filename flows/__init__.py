"""Prefect flows and deployments. Import them as `reeltune.flows`."""
