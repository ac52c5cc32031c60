"""What a model name stands for: its family, geometry and default settings. Needs no weights."""

from collections.abc import Mapping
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
    options: dict[str, Any]


def describe(model: ModelSettings, root: Path) -> Description:
    """A preset is described from memory; any other model from its JSON files."""
    if model.name in presets():
        spec, preset = presets()[model.name]
        defaults = {"data.fps": preset.geometry.fps, **spec.defaults, **preset.defaults}
        components = {**preset.components, **model.components}
        for key, value in preset.options.items():
            if model.options.get(key, value) != value:
                raise UserError(f"model.options.{key}: {model.name} stands for {value}. Remove the option.")
        options = {**model.options, **preset.options}
        return Description(spec, preset.geometry, defaults, preset.hub_id, components, options)
    if model.name.endswith(".safetensors"):
        raise UserError(
            f"model.name: {model.name} is one file, not a whole model. Name the model that it is a version "
            "of, and give the file as model.components.transformer."
        )
    listing = list_model(open_source(model.name, root, model.revision), model.components, root)
    for spec in specs().values():
        if spec.recognises(listing):
            geometry = spec.geometry(listing)
            defaults = {"data.fps": geometry.fps, **spec.defaults, **spec.defaults_for(listing)}
            return Description(spec, geometry, defaults, model.name, model.components, model.options)
    found = f"holds a {listing.pipeline}" if listing.pipeline else "has no model_index.json"
    raise UserError(
        f"model.name: {model.name} {found}, so it is not a model that reeltune trains. "
        f"Give a diffusers folder of one of these families: {', '.join(specs())}."
    )


def list_model(base: Source, components: Mapping[str, str], root: Path) -> Listing:
    """The base model's files. A component that is taken from elsewhere answers for its own config."""

    def read_json(name: str) -> dict[str, Any]:
        component, _, file = name.partition("/")
        if component in components:
            source = open_component(component, components[component], root)
            if own := next((own for own in (name, file) if own in source.files), None):
                return source.read_json(own)
        return base.read_json(name)

    return Listing(base.files, read_json)


def open_component(name: str, location: str, root: Path, revision: str | None = None) -> Source:
    try:
        return open_source(location, root, revision)
    except UserError:
        raise UserError(
            f"model.components.{name}: {location} does not exist. "
            "Give a folder, a .safetensors file or a hub id."
        ) from None
