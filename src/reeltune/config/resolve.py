"""Putting settings together: the model's defaults, then the file, then overrides."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reeltune.config.settings import FIELDS, Settings, parse
from reeltune.errors import UserError
from reeltune.models.catalog import describe


def resolve(
    stored: Mapping[str, Any], overrides: Mapping[str, Any], root: Path, origin: str = "params.yaml"
) -> Settings:
    """Complete, valid settings. A local model's path is relative to `root`.

    When the overrides name another model, values that still equal the old model's defaults follow it.
    """
    before = parse(stored, origin)
    values, chosen = dict(stored), _expand(overrides, before)
    model = parse(values | chosen, "-S").model
    if stored and model.name != before.model.name:
        try:
            outgoing = parse(describe(before.model, root).defaults, "defaults").flat()
        except UserError:  # the old name may be the very mistake that is being mended
            outgoing = {}
        current = before.flat()
        values = {k: v for k, v in values.items() if k not in outgoing or current[k] != outgoing[k]}
    values |= chosen
    if FIELDS.keys() - values.keys():
        values = describe(model, root).defaults | values
    return parse(values, origin)


def _expand(overrides: Mapping[str, Any], before: Settings) -> dict[str, Any]:
    """Turn `model.options.x=1` into the whole new value of `model.options`."""
    current, expanded = before.flat(), dict[str, Any]()
    for key, value in overrides.items():
        parent, _, name = key.rpartition(".")
        if isinstance(current.get(parent), dict):
            merged = {**expanded.get(parent, current[parent]), name: value}
            expanded[parent] = {k: v for k, v in merged.items() if k != name or v is not None}
        else:
            expanded[key] = value
    return expanded
