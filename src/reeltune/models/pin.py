"""`model.lock`: the base model by content, so that no stage needs its files to compute a key."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from reeltune.config.model import ModelSettings, Task
from reeltune.digests import Memo, digest
from reeltune.errors import UserError
from reeltune.families import specs
from reeltune.families.spec import FamilySpec, Geometry
from reeltune.models.components import CONFIG, Component, portable
from reeltune.tables import Record


class PinnedModel(Record):
    settings: ModelSettings
    family: str
    location: str | None
    geometry: Geometry
    options: dict[str, Any]
    components: dict[str, Component]
    index: dict[str, Any] = {}  # model_index.json: the pipeline's class, its components' and its settings

    @property
    def spec(self) -> FamilySpec:
        return specs()[self.family]

    @property
    def task(self) -> Task:
        return self.settings.task

    @property
    def pipeline(self) -> str | None:
        return self.index.get("_class_name")

    def _digest(self, names: set[str], options: dict[str, Any]) -> str:
        parts = {name: part.digest for name, part in self.components.items() if name in names}
        of_pipeline = {key: value for key, value in self.index.items() if not isinstance(value, list)}
        return digest(self.family, parts, options, of_pipeline)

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

    def portable(self) -> Self:
        """For files that are shared: without this machine's paths and the options that change no weight."""
        options = self.spec.parse_options(self.options).decisive()
        chosen = {name: portable(location) for name, location in self.settings.components.items()}
        changes = {
            "settings": self.settings.model_copy(
                update={"name": portable(self.settings.name), "components": chosen, "options": options}
            ),
            "options": options,
            "location": self.location and portable(self.location),
            "components": {name: part.portable() for name, part in self.components.items()},
        }
        return self.model_copy(update=changes)

    def remember_places(self, memo: Memo) -> None:
        for part in self.components.values():
            memo.put(digest("place", part.digest), part.model_dump())

    def on_this_machine(self, current: "PinnedModel", memo: Memo) -> Self:
        """Undo `portable`: each part where its content was last seen, and `current`'s neutral options."""
        in_use = {part.digest: part for part in current.components.values()}

        def placed(part: Component) -> Component:
            seen = None if part.revision else memo.get(digest("place", part.digest))
            return in_use.get(part.digest) or Component.model_validate(seen or part)

        decisive = current.spec.parse_options(current.options).decisive()
        neutral = {key: value for key, value in current.options.items() if key not in decisive}
        options = self.options | (neutral if current.family == self.family else {})
        components = {name: placed(part) for name, part in self.components.items()}
        return self.model_copy(update={"components": components, "options": options})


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
            if component.refreshed(name, self.root, memo) != component:
                raise UserError(
                    f"The {name} in {component.location} has changed since it was pinned. "
                    "Run `reeltune run` to take in the change, or put the earlier files back."
                )
        paths = {file: self._fetch(name, component, file) for file in component.files}
        return paths[component.single_file] if component.single_file else next(iter(paths.values())).parent

    def config(self, name: str, file: str = CONFIG) -> dict[str, Any]:
        """One of a component's JSON files, without fetching its weights; empty if there is none."""
        component = self.model.components.get(name)
        if component is None or file not in (holder := component.config or component).files:
            return {}
        path = self._fetch(name, holder, file)
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            raise UserError(f"{path} is not a JSON object. Download it again.") from None

    def _fetch(self, name: str, component: Component, file: str) -> Path:
        if not (path := component.fetch(file, self.root)).is_file():
            raise UserError(
                f"The {name} of {component.location} is needed, but {path} is not on this machine. "
                f"Put it there, or give a copy as model.name or model.components.{name} "
                "and run `reeltune sync`."
            )
        return path
