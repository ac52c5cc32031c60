"""Prefect tasks. Import them as `reeltune.tasks`."""
