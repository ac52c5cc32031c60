"""One part of a model, pinned by exactly the files that its loader reads."""

import re
from pathlib import Path, PurePosixPath
from typing import Self

from reeltune.digests import Memo, digest
from reeltune.errors import UserError
from reeltune.models.sources import HubSource, LocalSource, Source
from reeltune.tables import Record

CONFIG = "config.json"
WEIGHTLESS = ("tokenizer", "scheduler", "image_processor", "feature_extractor")
# In each library's order of preference; {} stands for a variant, such as ".fp16".
WEIGHT_FILES = (
    "diffusion_pytorch_model.safetensors.index{}.json",
    "diffusion_pytorch_model.safetensors{}.index.json",
    "diffusion_pytorch_model{}.safetensors",
    "model{}.safetensors",
    "model.safetensors.index{}.json",
)
VARIANTS = ("", ".bf16", ".fp16")
STANDARD_NAME = re.compile(r"(diffusion_pytorch_)?model[.-]")


class Component(Record):
    location: str
    revision: str | None
    subfolder: str
    files: dict[str, str]  # name to SHA-256
    config: "Component | None" = None  # the base model's, for weights that come as one bare file

    @property
    def digest(self) -> str:
        borrowed = self.config.files.values() if self.config else ()
        return digest(sorted([*self.files.values(), *borrowed]))

    @property
    def single_file(self) -> str | None:
        """The name of the weights, if `from_pretrained` would not find them."""
        weights = [name for name in self.files if name.endswith(".safetensors")]
        is_standard = CONFIG in self.files and all(map(STANDARD_NAME.match, weights))
        return weights[0] if len(weights) == 1 and not is_standard else None

    @property
    def variant(self) -> str | None:
        return next((found[1] for name in self.files if (found := re.search(r"\.(bf16|fp16)\b", name))), None)

    def source(self, root: Path) -> Source:
        return HubSource(self.location, self.revision) if self.revision else LocalSource(self.location, root)

    def fetch(self, file: str, root: Path) -> Path:
        return self.source(root).fetch(_join(self.subfolder, file))

    def refreshed(self, name: str, root: Path, memo: Memo) -> Self:
        """With local files hashed afresh. What is absent here keeps its pin: a clone need not have it."""
        if self.revision:
            return self
        try:
            files = _checksums(name, self.source(root), self.subfolder, memo)
        except UserError:
            return self
        is_absent = files.keys() < self.files.keys() and files.items() <= self.files.items()
        return self if is_absent else self.model_copy(update={"files": files})

    def portable(self) -> Self:
        config = self.config and self.config.portable()
        return self.model_copy(update={"location": portable(self.location), "config": config})


def portable(location: str) -> str:
    """A location that tells nothing about this machine."""
    path = Path(location).expanduser()
    return path.name if path.is_absolute() else location


def pin_component(name: str, source: Source, subfolder: str, memo: Memo) -> Component | None:
    files = _checksums(name, source, subfolder, memo)
    return _component(source, subfolder, files) if files else None


def pin_config(source: Source, subfolder: str, memo: Memo) -> Component | None:
    if (path := _join(subfolder, CONFIG)) not in source.files:
        return None
    return _component(source, subfolder, {CONFIG: source.checksum(path, memo)})


def files_in(source: Source, subfolder: str) -> list[str]:
    paths = map(PurePosixPath, source.files)
    return [path.name for path in paths if path.parent == PurePosixPath(subfolder)]


def _component(source: Source, subfolder: str, files: dict[str, str]) -> Component:
    return Component(location=source.location, revision=source.revision, subfolder=subfolder, files=files)


def _join(subfolder: str, name: str) -> str:
    return PurePosixPath(subfolder, name).as_posix()


def _checksums(component: str, source: Source, subfolder: str, memo: Memo) -> dict[str, str]:
    present = files_in(source, subfolder)
    if component.startswith(WEIGHTLESS):
        names = [n for n in present if n.endswith((".json", ".model", ".txt")) and ".safetensors" not in n]
    elif (names := _weight_files(source, subfolder, present)) and CONFIG in present:
        names.append(CONFIG)
    return {name: source.checksum(_join(subfolder, name), memo) for name in sorted(names)}


def _weight_files(source: Source, subfolder: str, present: list[str]) -> list[str]:
    """Repositories keep several copies of their weights side by side; only one is loaded."""
    place = _join(source.location, subfolder)
    preferred = (pattern.format(variant) for variant in VARIANTS for pattern in WEIGHT_FILES)
    name = next((name for name in preferred if name in present), None)
    if name is None:
        others = [name for name in present if name.endswith(".safetensors")]
        if len(others) > 1:
            raise UserError(
                f"{place} holds {len(others)} weight files and no index of them. "
                "Download it again, or give the path of one file in model.components."
            )
        return others
    if name.endswith(".safetensors"):
        return [name]
    shards = set(source.read_json(_join(subfolder, name)).get("weight_map", {}).values())
    if missing := sorted(shards - set(present)):
        raise UserError(f"{place} lacks {missing[0]}, which its index lists. Download it again.")
    return [name, *shards]
