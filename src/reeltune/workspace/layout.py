"""Where everything lives in a workspace."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from reeltune.config.params import read_params, write_params
from reeltune.config.resolve import resolve
from reeltune.config.settings import Settings
from reeltune.data.records import Example, Split
from reeltune.errors import UserError
from reeltune.models.pin import ModelFiles, PinnedModel
from reeltune.store.shelf import Shelf
from reeltune.tables import read_record, read_table


def is_url(location: object) -> bool:
    return isinstance(location, str) and "://" in location


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root = root.resolve()
        self.params = root / "params.yaml"
        self.model_lock = root / "model.lock"

        self.snapshot = root / "data/raw"
        self.clips = root / "data/clips.jsonl"
        self.samples = root / "data/samples.jsonl"
        self.set_aside = root / "data/set_aside.jsonl"
        self.report = root / "data/report.html"

        self.manifest = root / "cache/manifest.jsonl"
        self.undecodable = root / "cache/set_aside.jsonl"
        self.latents = root / "cache/latents"
        self.captions = root / "cache/captions"
        self.prompts = root / "cache/prompts"

        self.trained_model = root / "outputs/model"
        self.history = root / "outputs/history.json"
        self.metrics = root / "outputs/metrics.json"
        self.validation = root / "outputs/validation"
        self.videos = root / "outputs/videos"

        self.state = root / ".reeltune"  # ignored by git and no DVC output
        self.memo = self.state / "memo.db"
        self.store = self.home / Path(os.environ.get("REELTUNE_STORE") or ".reeltune/store").expanduser()
        self.latent_shelf = Shelf(self.store / "latents")
        self.text_shelf = Shelf(self.store / "text")

    @classmethod
    def find(cls, start: str | Path = ".") -> Self:
        start = Path(start).resolve()
        for folder in (start, *start.parents):
            if (folder / "params.yaml").is_file() and (folder / ".dvc").is_dir():
                return cls(folder)
        raise UserError(
            f"{start} is not in a workspace. Change to one, or make one with `reeltune init DIR --data DATA`."
        )

    @property
    def home(self) -> Path:
        """The lasting workspace: `dvc exp run --temp` works in a copy that it then deletes."""
        origin = Path(os.environ.get("DVC_ROOT", self.root))
        return origin if self.root.is_relative_to(origin / ".dvc") else self.root

    @cached_property
    def settings(self) -> Settings:
        return resolve(read_params(self.params), {}, self.home)

    def with_overrides(self, overrides: Mapping[str, Any]) -> Settings:
        """The settings as `overrides` would leave them. Nothing is written."""
        return resolve(read_params(self.params), overrides, self.home)

    def save_settings(self, settings: Settings) -> None:
        """Write the values that differ from the file's, and the keys that it lacks."""
        stored = read_params(self.params) if self.params.exists() else {}
        if changed := {k: v for k, v in settings.flat().items() if k not in stored or stored[k] != v}:
            write_params(self.params, changed)
        self.settings = settings

    @property
    def source(self) -> Path | None:
        location = self.settings.data.source
        if not location or is_url(location):
            return None
        return (self.root / Path(location).expanduser()).resolve()

    @property
    def dataset(self) -> Path:
        """What the stages read: the source itself if it is inside the workspace, else its snapshot."""
        return self.source if self.source and self.source.is_relative_to(self.root) else self.snapshot

    @property
    def model(self) -> PinnedModel:
        return read_record(self.model_lock, PinnedModel)

    def model_files(self, model: PinnedModel | None = None) -> ModelFiles:
        return ModelFiles(model or self.model, self.home, self.memo)

    def examples(self, split: Split | None = None) -> list[Example]:
        return [row for row in read_table(self.manifest, Example) if split in (None, row.split)]
