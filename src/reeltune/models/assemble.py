"""From the `model` settings to a pinned model whose parts are all there and fit together."""

from pathlib import Path
from typing import Any

from reeltune.config.model import ModelSettings
from reeltune.digests import Memo
from reeltune.errors import UserError, did_you_mean
from reeltune.families import presets
from reeltune.models.catalog import Description, describe, list_model, open_component
from reeltune.models.components import CONFIG, Component, files_in, pin_component, pin_config
from reeltune.models.pin import ModelFiles, PinnedModel
from reeltune.models.sources import LocalSource, Source, open_source

INDEX = "model_index.json"


def pin_model(settings: ModelSettings, root: Path, memo: Memo, previous: PinnedModel | None) -> PinnedModel:
    """Local files are hashed afresh. Hub files, and local ones that are absent here, keep their pin."""
    if previous and previous.settings == settings and _is_current(previous, root, memo):
        model = previous
    else:
        model = _assemble(settings, root, memo, previous)
    model.remember_places(memo)
    return model


def _is_current(model: PinnedModel, root: Path, memo: Memo) -> bool:
    if model.location and (base := LocalSource(model.location, root)).fetch(INDEX).is_file():
        if _read_index(base) != model.index:
            return False
        lent = [part.config for part in model.components.values() if part.config]
        if any(pin_config(base, config.subfolder, memo) not in (config, None) for config in lent):
            return False
    return all(part.refreshed(name, root, memo) == part for name, part in model.components.items())


def _assemble(settings: ModelSettings, root: Path, memo: Memo, previous: PinnedModel | None) -> PinnedModel:
    earlier = previous.components if previous else {}
    if previous and previous.settings.revision != settings.revision:
        earlier = {name: part for name, part in earlier.items() if part.location != previous.location}
    revisions = {part.location: part.revision for part in earlier.values()}
    at_pin = settings.model_copy(update={"revision": revisions.get(settings.name) or settings.revision})
    described = describe(at_pin, root)
    _check_settings(settings, described)
    spec, location = described.spec, described.location
    options = spec.parse_options(described.options)
    base = open_source(location, root, revisions.get(location) or settings.revision) if location else None

    found: dict[str, Component | None] = {}
    for name in spec.components:
        subfolder, known = spec.subfolder(name, options), earlier.get(name)
        if own := described.components.get(name):
            source = open_component(name, own, root, revisions.get(own))
            found[name] = _pin_replacement(name, source, subfolder, base, known, memo)
        elif base:
            found[name] = _pin(name, base, subfolder, known, memo)
    model = PinnedModel(
        settings=settings,
        family=spec.name,
        location=location,
        geometry=described.geometry,
        options=options.model_dump(mode="json", exclude_defaults=True),
        components=_completed(found, previous, described),
        index=_read_index(base) if base else {},
    )
    _check_fit(ModelFiles(model, root, None), base)
    return model


def _check_settings(settings: ModelSettings, described: Description) -> None:
    spec = described.spec
    if settings.task not in spec.tasks:
        raise UserError(f"model.task: {settings.name} has no {settings.task}. Use {' or '.join(spec.tasks)}.")
    for name in sorted(described.components.keys() - set(spec.components)):
        hint = did_you_mean(name, spec.components) or f" It has: {', '.join(spec.components)}."
        raise UserError(f"model.components: {spec.name} has no {name}.{hint}")


def _read_index(base: Source) -> dict[str, Any]:
    index = base.read_json(INDEX) if INDEX in base.files else {}
    return {k: v for k, v in index.items() if v is not None and (k == "_class_name" or k[0] != "_")}


def _pin(name: str, source: Source, subfolder: str, known: Component | None, memo: Memo) -> Component | None:
    """A commit never changes, so a hub component that is pinned already is not asked for again."""
    place = (source.location, source.revision, subfolder)
    if known and known.revision and (known.location, known.revision, known.subfolder) == place:
        return known
    return pin_component(name, source, subfolder, memo)


def _pin_replacement(
    name: str, source: Source, subfolder: str, base: Source | None, known: Component | None, memo: Memo
) -> Component:
    """`source` is a whole model, the component's own folder or its weights alone."""
    component = _pin(name, source, subfolder if files_in(source, subfolder) else "", known, memo)
    if component is None:
        raise UserError(
            f"model.components.{name}: {source.location} has no usable {name}. "
            "reeltune reads JSON and .safetensors files, and never pickles such as .bin, .pt or .ckpt."
        )
    if not component.single_file or CONFIG in component.files:
        return component
    if not (config := base and pin_config(base, subfolder, memo)):
        raise UserError(
            f"model.components.{name}: {source.location} is weights alone, and model.name has no "
            f"{subfolder}/{CONFIG} to go with them. Give a folder that holds both."
        )
    return component.model_copy(update={"config": config})


def _completed(
    found: dict[str, Component | None], previous: PinnedModel | None, described: Description
) -> dict[str, Component]:
    """A copy of the pinned model may lack its encoders, whose work is cached. They stay pinned."""
    spec, present = described.spec, {name: part for name, part in found.items() if part}
    if previous:
        encoders = {*spec.video_encoders, *spec.text_encoders} - previous.settings.components.keys()
        lacking = {n: part for n, part in previous.components.items() if n in encoders - present.keys()}
        if _digests(present | lacking) == _digests(previous.components):
            present |= lacking
    for name in sorted(found.keys() - present.keys() - set(spec.optional_components)):
        raise UserError(
            f"The model {described.location} has no usable {name}: reeltune reads JSON and "
            f".safetensors files. Download it again, or set model.components.{name}."
        )
    return present


def _digests(components: dict[str, Component]) -> dict[str, str]:
    return {name: part.digest for name, part in components.items()}


def _check_fit(files: ModelFiles, base: Source | None) -> None:
    model, replaced = files.model, files.model.settings.components
    for name, location in replaced.items():
        expected, given = model.index.get(name, [None])[-1], files.config(name).get("_class_name")
        if expected and given and expected != given:
            raise UserError(
                f"model.components.{name}: {location} holds a {given}, but {model.settings.name} "
                f"needs a {expected}. Give one that was made for this model."
            )
    if base and "vae" in replaced and model.settings.name in presets():
        actual = model.spec.geometry(list_model(base, replaced, files.root))
        sizes = [(g.time_ratio, g.space_ratio, g.channels) for g in (actual, model.geometry)]
        if sizes[0] != sizes[1]:
            raise UserError(
                f"model.components.vae: {replaced['vae']} has the time ratio, space ratio and channels "
                f"{sizes[0]}, but {model.settings.name} needs {sizes[1]}. Give one made for this model."
            )
    model.spec.check(model.task, files.config)
