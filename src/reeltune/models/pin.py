"""`model.lock`: the base model by content, so that no stage needs its files to compute a key."""

import json
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from reeltune.config.model import ModelSettings, Task
from reeltune.digests import Memo, digest
from reeltune.errors import UserError, did_you_mean
from reeltune.families import specs
from reeltune.families.spec import FamilySpec, Geometry
from reeltune.models.catalog import describe
from reeltune.models.sources import HubSource, LocalSource, Source, local_path, open_source
from reeltune.tables import Record

LOADED_SUFFIXES = (".json", ".safetensors", ".model", ".txt")
WEIGHT_VARIANT = re.compile(r"\.(fp16|bf16|non_ema)[.-]")


class Component(Record):
    location: str
    revision: str | None
    subfolder: str
    files: dict[str, str]  # name to content hash

    @property
    def digest(self) -> str:
        return digest(sorted(self.files.values()))


class PinnedModel(Record):
    settings: ModelSettings
    family: str
    location: str | None
    geometry: Geometry
    options: dict[str, Any]
    components: dict[str, Component]

    @property
    def spec(self) -> FamilySpec:
        return specs()[self.family]

    @property
    def task(self) -> Task:
        return self.settings.task

    def _digest(self, names: set[str], options: dict[str, Any]) -> str:
        parts = {name: part.digest for name, part in self.components.items() if name in names}
        return digest(self.family, parts, options)

    @property
    def video_digest(self) -> str:
        """Everything about the model that decides a latent entry."""
        options = {k: v for k, v in self.options.items() if k in self.spec.video_options}
        return self._digest(set(self.spec.video_encoders), {"task": self.task, **options})

    @property
    def text_digest(self) -> str:
        """Everything about the model that decides a text entry."""
        options = {k: v for k, v in self.options.items() if k in self.spec.text_options}
        return self._digest(set(self.spec.text_encoders), options)

    @property
    def digest(self) -> str:
        """The base model, its task and the options that change what it computes."""
        options = self.spec.parse_options(self.options).decisive()
        return self._digest(set(self.components), {"task": self.task, **options})


def pin_model(settings: ModelSettings, root: Path, memo: Memo, previous: PinnedModel | None) -> PinnedModel:
    """Local files are hashed afresh. Hub files, and local ones that are absent here, keep their pin."""
    if previous and previous.settings == settings:
        components = {name: _refresh(name, part, root, memo) for name, part in previous.components.items()}
        if components == previous.components:
            return previous

    described = describe(settings, root)
    spec = described.spec
    if settings.task not in spec.tasks:
        raise UserError(f"model.task: {settings.name} has no {settings.task}. Use {' or '.join(spec.tasks)}.")
    options = spec.parse_options(settings.options)
    for name in described.components.keys() - set(spec.components):
        raise UserError(f"model.components: {spec.name} has no {name}.{did_you_mean(name, spec.components)}")

    known = {(c.location, c.revision) for c in previous.components.values()} if previous else set()
    revisions = dict(known) if previous and previous.settings.revision == settings.revision else {}
    if described.location and settings.revision:
        revisions.setdefault(described.location, settings.revision)
    sources: dict[str, Source] = {}
    components = {}
    for name in spec.components:
        if not (location := described.components.get(name, described.location)):
            continue
        if location not in sources:
            sources[location] = open_source(location, root, revisions.get(location))
        source, subfolder = sources[location], spec.subfolder(name, options)
        if name in described.components and not _files_in(source, subfolder):
            subfolder = ""  # the location is the component itself
        if files := _checksums(name, source, subfolder, memo):
            components[name] = Component(
                location=location, revision=source.revision, subfolder=subfolder, files=files
            )
        elif name in described.components or name not in spec.optional_components:
            raise UserError(
                f"The model {location} has no usable {name}: reeltune reads JSON and safetensors files. "
                f"Download it again, or set model.components.{name}."
            )
    model = PinnedModel(
        settings=settings,
        family=spec.name,
        location=described.location,
        geometry=described.geometry,
        options=options.model_dump(mode="json", exclude_defaults=True),
        components=components,
    )
    spec.check(model.task, ModelFiles(model, root, None).config)
    return model


def _files_in(source: Source, subfolder: str) -> list[str]:
    paths = map(PurePosixPath, source.files)
    return [path.name for path in paths if path.parent == PurePosixPath(subfolder)]


def _checksums(component: str, source: Source, subfolder: str, memo: Memo) -> dict[str, str]:
    names = [name for name in _files_in(source, subfolder) if name.endswith(LOADED_SUFFIXES)]
    if component.startswith(("tokenizer", "scheduler", "image_processor")):
        names = [name for name in names if ".safetensors" not in name]
    elif not any(name.endswith(".safetensors") for name in names):
        return {}
    if len(names) > 1:
        names = [name for name in names if not WEIGHT_VARIANT.search(name)]
    return {name: source.checksum(PurePosixPath(subfolder, name).as_posix(), memo) for name in names}


def _refresh(name: str, component: Component, root: Path, memo: Memo) -> Component:
    path = local_path(component.location, root)
    if component.revision or not path.exists():
        return component
    files = _checksums(name, LocalSource(path), component.subfolder, memo)
    return component.model_copy(update={"files": files}) if files else component


@dataclass(frozen=True)
class ModelFiles:
    """A pinned model's files on this machine."""

    model: PinnedModel
    root: Path
    memo_path: Path | None

    def __contains__(self, name: str) -> bool:
        return name in self.model.components

    def path(self, name: str) -> Path:
        """The component's folder (or its single file), downloaded if need be and true to its pin."""
        component = self.model.components[name]
        with Memo(self.memo_path) as memo:
            if _refresh(name, component, self.root, memo) != component:
                raise UserError(
                    f"The {name} in {component.location} has changed since model.lock was written. "
                    "Run `reeltune sync` to take in the change, or put the earlier files back."
                )
        paths = [self._fetch(name, file) for file in component.files]
        return paths[0] if local_path(component.location, self.root).is_file() else paths[0].parent

    def config(self, name: str, file: str = "config.json") -> dict[str, Any]:
        """One of a component's JSON files, without fetching its weights; empty if there is none."""
        if name not in self or file not in self.model.components[name].files:
            return {}
        return dict(json.loads(self._fetch(name, file).read_bytes()))

    def _fetch(self, name: str, file: str) -> Path:
        component = self.model.components[name]
        source = (
            HubSource(component.location, component.revision)
            if component.revision
            else LocalSource(local_path(component.location, self.root))
        )
        path = source.fetch(PurePosixPath(component.subfolder, file).as_posix())
        if not path.is_file():
            raise UserError(
                f"The {name} of {component.location} is needed but not on this machine. "
                f"Put it there, or set model.components.{name}."
            )
        return path
