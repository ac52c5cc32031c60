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
    values = dict(stored)
    model = parse(_overridden(values, overrides), "-S").model
    if stored and model.name != before.model.name:
        try:
            outgoing = parse(describe(before.model, root).defaults, "defaults").flat()
        except UserError:  # the old name may be the very mistake that is being mended
            outgoing = {}
        current = before.flat()
        values = {k: v for k, v in values.items() if k not in outgoing or current[k] != outgoing[k]}
    if FIELDS.keys() - values.keys():
        values = _over_defaults(describe(model, root).defaults, values)
    return parse(_overridden(values, overrides), origin)


def _over_defaults(defaults: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """The user's options add to the model's default ones."""
    options = {**defaults.get("model.options", {}), **values.get("model.options", {})}
    return {**defaults, **values, "model.options": options}


def _overridden(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A key such as `model.options.x` changes one item of a mapping; null takes the item out."""
    result = dict(values)
    for key, value in overrides.items():
        parent, _, name = key.rpartition(".")
        if parent in FIELDS and isinstance(FIELDS[parent].default, dict):
            merged = {**result.get(parent, {}), name: value}
            result[parent] = {k: v for k, v in merged.items() if k != name or v is not None}
        else:
            result[key] = value
    return result
