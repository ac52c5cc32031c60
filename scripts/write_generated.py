"""Rewrite the checked-in files that follow from the code: run `make generated`."""

import json
from itertools import groupby
from pathlib import Path

from reeltune.cli.pipeline import demo_settings
from reeltune.config.resolve import resolve
from reeltune.config.settings import FIELDS, Settings
from reeltune.workspace.code_stamps import follow_installed_code
from reeltune.workspace.graph import write_graph
from reeltune.workspace.layout import Workspace

CHECKOUT = Path(__file__).parents[1]
MARKER = "<!-- Written by `make generated` from here on. -->\n"


def settings_reference() -> str:
    defaults, lines = Settings().flat(), []
    for section, keys in groupby(FIELDS, key=lambda key: key.rpartition(".")[0]):
        lines += ["", f"### {section or 'Top level'}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for key in keys:
            mark = " †" if FIELDS[key].json_schema_extra else ""
            default = json.dumps(defaults[key]).removesuffix(".0")
            meaning = FIELDS[key].description.replace("|", r"\|").replace("<", r"\<")
            lines.append(f"| `{key}`{mark} | `{default}` | {meaning} |")
    return "\n".join(lines) + "\n"


def write_workspace(root: Path) -> None:
    """The demo, on the clips in examples/."""
    ws = Workspace(root)
    for name in ("params.yaml", "dvc.yaml"):
        (root / name).unlink(missing_ok=True)
    ws.save_settings(resolve({}, demo_settings() | {"data.source": "examples/balls"}, root))
    write_graph(ws)
    follow_installed_code(ws)


if __name__ == "__main__":
    page = CHECKOUT / "docs/configuration.md"
    page.write_text(page.read_text().partition(MARKER)[0] + MARKER + settings_reference())
    write_workspace(CHECKOUT)
