"""What a model name stands for: its family, geometry and default settings. Needs no weights."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reeltune.config.model import ModelSettings
from reeltune.errors import UserError
from reeltune.families import presets, specs
from reeltune.families.spec import FamilySpec, Geometry, Listing
from reeltune.models.sources import Source, open_source


@dataclass(frozen=True)
class Description:
    spec: FamilySpec
    geometry: Geometry
    defaults: dict[str, Any]  # settings by dotted key
    location: str | None  # of the whole model; None when it is put together from components
    components: dict[str, str]


def describe(model: ModelSettings, root: Path) -> Description:
    """A preset is described from memory; any other model from its JSON files."""
    if model.name in presets():
        spec, preset = presets()[model.name]
        defaults = {"data.fps": preset.geometry.fps, **spec.defaults, **preset.defaults}
        components = {**preset.components, **model.components}
        return Description(spec, preset.geometry, defaults, preset.hub_id, components)
    listing = list_source(open_source(model.name, root, model.revision), model.name)
    for spec in specs().values():
        if spec.recognises(listing):
            geometry = spec.geometry(listing)
            defaults = {"data.fps": geometry.fps, **spec.defaults, **spec.defaults_for(listing)}
            return Description(spec, geometry, defaults, model.name, model.components)
    found = f"holds a {listing.pipeline}" if listing.pipeline else "has no model_index.json"
    raise UserError(
        f"model.name: {model.name} {found}, so it is not a model that reeltune trains. "
        f"Give a diffusers folder of one of these families: {', '.join(specs())}."
    )


def list_source(source: Source, location: str) -> Listing:
    def read_json(name: str) -> dict[str, Any]:
        if name not in source.files:
            raise UserError(f"The model {location} has no {name}. Download it again in the diffusers layout.")
        try:
            return dict(json.loads(source.fetch(name).read_bytes()))
        except ValueError:
            raise UserError(f"{name} of the model {location} is not valid JSON. Download it again.") from None

    return Listing(source.files, read_json)
