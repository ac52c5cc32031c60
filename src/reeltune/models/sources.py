"""The two places a model's files come from: a local path and a hub repository."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from reeltune.digests import Memo
from reeltune.errors import UserError, did_you_mean
from reeltune.families import presets

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class LocalSource:
    revision = None

    def __init__(self, path: Path) -> None:
        self._folder = path if path.is_dir() else path.parent
        self._path = path

    @cached_property
    def files(self) -> list[str]:
        if self._path.is_file():
            return [self._path.name]
        found = [*self._folder.glob("*"), *self._folder.glob("*/*")]
        return sorted(path.relative_to(self._folder).as_posix() for path in found if path.is_file())

    def checksum(self, name: str, memo: Memo) -> str:
        return memo.sha256(self.fetch(name))

    def fetch(self, name: str) -> Path:
        return self._folder / name


class HubSource:
    """Files are fetched one by one, so that a stage downloads only the parts that it loads."""

    def __init__(self, repository: str, revision: str | None) -> None:
        self._repository = repository
        self._requested = revision

    @cached_property
    def _listing(self) -> tuple[str, list[str]]:
        from huggingface_hub import HfApi

        try:
            with self._explained():
                info = HfApi().model_info(self._repository, revision=self._requested, timeout=20)
        except UserError:
            if snapshot := self._downloaded_snapshot():
                return snapshot.name, LocalSource(snapshot).files
            raise
        return str(info.sha), sorted(file.rfilename for file in info.siblings or [])

    @property
    def revision(self) -> str:
        is_commit = self._requested and re.fullmatch(r"[0-9a-f]{40}", self._requested)
        return str(self._requested) if is_commit else self._listing[0]

    @property
    def files(self) -> list[str]:
        return self._listing[1]

    def checksum(self, name: str, memo: Memo) -> str:
        """The hub's own content hash of a file, which needs no download."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

        cached = try_to_load_from_cache(self._repository, name, revision=self.revision)
        if isinstance(cached, str) and Path(cached).is_symlink():
            return Path(cached).readlink().name  # the hub's cache names each blob by that hash
        with self._explained():
            return str(get_hf_file_metadata(hf_hub_url(self._repository, name, revision=self.revision)).etag)

    def fetch(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        with self._explained():
            return Path(hf_hub_download(self._repository, name, revision=self.revision))

    def _downloaded_snapshot(self) -> Path | None:
        from huggingface_hub.constants import HF_HUB_CACHE

        folder = Path(HF_HUB_CACHE) / f"models--{self._repository.replace('/', '--')}"
        reference = folder / "refs" / (self._requested or "main")
        commit = reference.read_text().strip() if reference.is_file() else self._requested
        return folder / "snapshots" / commit if commit and (folder / "snapshots" / commit).is_dir() else None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
            cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
            raise UserError(
                f"{self._repository} is not a local folder and could not be downloaded: {cause}\n"
                "Check the name and your connection, run `hf auth login` if the model is gated, "
                "or give the path of a local diffusers folder."
            ) from error


Source = LocalSource | HubSource


def local_path(location: str, root: Path) -> Path:
    return root / Path(location).expanduser()


def open_source(location: str, root: Path, revision: str | None = None) -> Source:
    if (path := local_path(location, root)).exists():
        return LocalSource(path)
    if HUB_ID.fullmatch(location):
        return HubSource(location, revision)
    raise UserError(
        f"The model {location} is not a preset, an existing path or a hub id."
        f"{did_you_mean(location, presets())}\nPresets: {', '.join(presets())}."
    )
