"""A dataset folder as a table of clips. Only content that was not seen before is opened."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from reeltune.config.data import IngestSettings
from reeltune.console import log, track
from reeltune.data.layouts import suffix
from reeltune.data.layouts.entries import Entry, find_entries, repeats_of
from reeltune.data.layouts.folder import Folder, frames_in, is_within
from reeltune.data.limits import MAX_CAPTION_BYTES, Unreadable
from reeltune.data.probe import Facts, probe
from reeltune.data.ready import tensor_shape
from reeltune.data.records import Array, Clip, File, Media, Ready
from reeltune.data.tracks import check_length, load_tracks
from reeltune.data.workers import isolated
from reeltune.digests import Memo, digest
from reeltune.errors import UserError
from reeltune.stamps import stamp


def ingest(root: Path, settings: IngestSettings, memo: Memo, origin: Path | None = None) -> Iterator[Clip]:
    """A row for everything that could be a clip. `origin` is where `root` was copied from."""
    entries, unread = find_entries(Folder(root, origin), settings)
    for place in settings.repeats:
        if not any(is_within(entry.path, place) for entry in entries):
            log.warning("data.repeats: the dataset has no clip in %s.", place)
    for entry in entries:
        _finish_captions(entry, settings)
    files = _Files(root, memo, (name for entry in entries if not entry.reason for name in _names(entry)))
    uncaptioned = "it has no caption; write one, or set data.default_caption"
    if unread:
        nearest = min(unread, key=lambda name: name.count("/"))
        uncaptioned += f". {nearest} was not read: {unread[nearest]}"
    return (_clip(entry, repeats_of(entry, settings), files, uncaptioned) for entry in entries)


def content_hash(path: Path, memo: Memo) -> str:
    if path.is_dir():
        return digest([memo.sha256(path / name) for name in frames_in(path)])
    return memo.sha256(path)


def check_unchanged(root: Path, files: Iterable[File], memo_path: Path) -> None:
    """Else the store would keep a file's new pixels under the hash of its old ones."""
    with Memo(memo_path) as memo:
        for name, sha256 in {file.path: file.sha256 for file in files}.items():
            if not (root / name).exists() or content_hash(root / name, memo) != sha256:
                raise UserError(
                    f"{root / name} has changed or gone since the ingest stage read it. "
                    "Run `reeltune run`, or `dvc pull` in a clone."
                )


def _finish_captions(entry: Entry, settings: IngestSettings) -> None:
    if entry.reason:
        return
    token = (settings.id_token or "").strip()
    if not entry.captions and settings.default_caption is not None:
        entry.captions = [settings.default_caption]
    if any(len(caption.encode()) > MAX_CAPTION_BYTES for caption in entry.captions):
        entry.captions, entry.reason = [], f"its caption is above the limit of {MAX_CAPTION_BYTES:,} bytes"
    if token:
        word = re.compile(rf"(?<!\w){re.escape(token)}(?!\w)")
        entry.captions = [text if word.search(text) else f"{token} {text}".strip() for text in entry.captions]


def _names(entry: Entry) -> Iterable[str]:
    return entry.ready.values() if entry.ready else (entry.path, *entry.conditions.values())


def _examine(root: Path, name: str) -> list[Facts]:
    try:
        if suffix(name) == ".pt":
            return [{"shape": tensor_shape(root / name)}]
        if suffix(name) == ".npz":
            return [{"shape": list(load_tracks(root / name).points.shape)}]
        return [probe(root / name)]
    except Unreadable as error:
        return [{"reason": str(error)}]


class _Files:
    """What each file holds, remembered by content. A crash or a hang is not remembered: it may pass."""

    def __init__(self, root: Path, memo: Memo, names: Iterable[str]) -> None:
        self.memo, self.stamp = memo, stamp("ingest")
        self.hashes: dict[str, str] = {}
        self.failures: dict[str, str] = {}  # by name
        distinct = dict.fromkeys(names)
        for name in track(distinct, "Hashing clips", len(distinct)):
            try:
                self.hashes[name] = content_hash(root / name, memo)
            except OSError as error:
                self.failures[name] = f"it cannot be opened: {error.strerror}"
        new = {key: name for name in self.hashes if memo.get(key := self._key(name)) is None}
        self.lost: dict[str, str] = {}  # by key
        for name, facts in track(isolated(partial(_examine, root), new.values()), "Reading clips", len(new)):
            if isinstance(facts, Unreadable):
                self.lost[self._key(name)] = str(facts)
            else:
                memo.put(self._key(name), facts)

    def _key(self, name: str) -> str:
        return digest("probe", self.stamp, self.hashes[name], suffix(name))

    def fields(self, name: str) -> dict[str, Any]:
        if name in self.failures:
            raise Unreadable(self.failures[name])
        facts = self.memo.get(key := self._key(name)) or {"reason": self.lost[key]}
        if "reason" in facts:
            raise Unreadable(facts["reason"])
        return {"path": name, "sha256": self.hashes[name], **facts}


def _clip(entry: Entry, repeats: int, files: _Files, uncaptioned: str) -> Clip:
    described = partial(Clip, path=entry.path, captions=entry.captions, repeats=repeats, listed=entry.listed)
    if entry.reason:
        return described(reason=entry.reason)
    try:
        parts = _ready(entry, files) if entry.ready else _footage(entry, files)
    except Unreadable as error:
        return described(reason=str(error))
    return (
        described(**parts) if entry.captions or "features" in entry.ready else described(reason=uncaptioned)
    )


def _ready(entry: Entry, files: _Files) -> dict[str, Any]:
    arrays = {}
    for role, name in entry.ready.items():
        try:
            arrays[role] = Array(**files.fields(name))
        except Unreadable as error:
            raise Unreadable(f"{name} cannot be used: {error}") from None
    return {"ready": Ready(**arrays)}


def _footage(entry: Entry, files: _Files) -> dict[str, Any]:
    media = Media(**files.fields(entry.path))
    parts: dict[str, Any] = {"media": media, "faults": dict(entry.faults)}
    for role, name in entry.conditions.items():
        try:
            if role == "tracks":
                check_length((tracks := Array(**files.fields(name))).shape[0], media)
                parts[role] = tracks
            else:
                parts[role] = Media(**files.fields(name))
        except Unreadable as error:
            parts["faults"][role] = f"{name}: {error}"
    return parts
