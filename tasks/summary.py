"""The Markdown summary that Prefect shows with a flow run."""

import re
from typing import Any

from prefect.artifacts import create_markdown_artifact

from reeltune.tracking.client import run_url


def publish_summary(outcome: dict[str, Any]) -> None:
    rows = [
        f"| {name} | {stage['status']} | {stage['seconds']:.1f} | {_plain(stage['summary'])} |"
        for name, stage in outcome["stages"].items()
    ]
    table = "\n".join(["| Stage | Status | Seconds | Result |", "|---|---|--:|---|", *rows])
    run_id = outcome["run_id"]
    run = f"\n\nMLflow run: [{run_id}]({run_url(run_id)})" if run_id else ""
    create_markdown_artifact(table + run, key="reeltune-summary", description="What each stage did")


def _plain(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|!&~#])", r"\\\1", " ".join(text.split()))
