"""The two places a model's files come from: a local path and a hub repository."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from reeltune.console import log
from reeltune.digests import Memo
from reeltune.errors import UserError, did_you_mean
from reeltune.families import presets

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
LFS_POINTER = b"version https://git-lfs"


class Source(ABC):
    location: str

    @property
    def revision(self) -> str | None:
        return None

    @cached_property
    @abstractmethod
    def files(self) -> list[str]:
        """Relative paths, with forward slashes."""

    @abstractmethod
    def fetch(self, name: str) -> Path: ...

    def checksum(self, name: str, memo: Memo) -> str:
        """The file's SHA-256, so that a model is the same model wherever it comes from."""
        path = self.fetch(name)
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise UserError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull` there.")
        return memo.sha256(path)

    def read_json(self, name: str) -> dict[str, Any]:
        remedy = "Download it again in the diffusers layout."
        if name not in self.files:
            raise UserError(f"The model {self.location} has no {name}. {remedy}")
        try:
            return dict(json.loads(self.fetch(name).read_bytes()))
        except (ValueError, TypeError):
            raise UserError(f"{name} of the model {self.location} is not a JSON object. {remedy}") from None


class LocalSource(Source):
    """A folder, or one file."""

    def __init__(self, location: str, root: Path) -> None:
        self.location = location
        self.path = local_path(location, root)
        self._folder = self.path.parent if self.path.is_file() else self.path

    @cached_property
    def files(self) -> list[str]:
        found = [self.path, *self.path.glob("*"), *self.path.glob("*/*")]
        return sorted(path.relative_to(self._folder).as_posix() for path in found if path.is_file())

    def fetch(self, name: str) -> Path:
        return self._folder / name


class HubSource(Source):
    """Files are fetched one by one, so that a stage downloads only the parts that it loads."""

    def __init__(self, repository: str, revision: str | None) -> None:
        self.location = repository
        self._requested = revision

    @cached_property
    def _listing(self) -> tuple[str, list[str]]:
        from huggingface_hub import HfApi

        try:
            with self._explained():
                info = HfApi().model_info(self.location, revision=self._requested, timeout=20)
        except UserError:
            if not (snapshot := self._downloaded_snapshot()):
                raise
            log.warning("The hub does not answer for %s; only downloaded files can be used.", self.location)
            return snapshot.name, LocalSource(snapshot.name, snapshot.parent).files
        return str(info.sha), sorted(file.rfilename for file in info.siblings or [])

    @property
    def revision(self) -> str:
        is_commit = self._requested and re.fullmatch(r"[0-9a-f]{40}", self._requested)
        return str(self._requested) if is_commit else self._listing[0]

    @cached_property
    def files(self) -> list[str]:
        return self._listing[1]

    def fetch(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        with self._explained():
            return Path(hf_hub_download(self.location, name, revision=self.revision))

    def checksum(self, name: str, memo: Memo) -> str:
        """The hub tags large files with their SHA-256, so weights need no download."""
        tag = self._tag(name) if name.endswith(".safetensors") else ""
        return tag if re.fullmatch(r"[0-9a-f]{64}", tag) else super().checksum(name, memo)

    def _tag(self, name: str) -> str:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

        if isinstance(cached := try_to_load_from_cache(self.location, name, revision=self.revision), str):
            return (
                Path(cached).readlink().name if Path(cached).is_symlink() else ""
            )  # a blob's name is its tag
        with self._explained():
            return str(get_hf_file_metadata(hf_hub_url(self.location, name, revision=self.revision)).etag)

    def _downloaded_snapshot(self) -> Path | None:
        from huggingface_hub.constants import HF_HUB_CACHE

        folder = Path(HF_HUB_CACHE) / f"models--{self.location.replace('/', '--')}"
        reference = folder / "refs" / (self._requested or "main")
        commit = reference.read_text().strip() if reference.is_file() else self._requested
        # A download by commit, as ours are, leaves no reference: then the latest snapshot stands for main.
        snapshots = [path for path in folder.glob("snapshots/*") if commit in (None, path.name)]
        return max(snapshots, key=lambda path: path.stat().st_mtime, default=None)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
            cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
            raise UserError(
                f"{self.location} is not a local folder and could not be downloaded: {cause}\n"
                "Check the name, model.revision and your connection, run `hf auth login` if the model is "
                "gated, or give the path of a local diffusers folder."
            ) from error


def local_path(location: str, root: Path) -> Path:
    return root / Path(location).expanduser()


def open_source(location: str, root: Path, revision: str | None = None) -> Source:
    if (local := LocalSource(location, root)).path.exists():
        return local
    if HUB_ID.fullmatch(location) and not location.endswith(".safetensors"):
        return HubSource(location, revision)
    raise UserError(
        f"The model {location} is not a preset, an existing path or a hub id."
        f"{did_you_mean(location, presets())}\nPresets: {', '.join(presets())}."
    )
