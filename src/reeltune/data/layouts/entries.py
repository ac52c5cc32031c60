"""Every layout brought to one form: a list of clips with their captions and companion files."""

import posixpath
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from reeltune.config.data import IngestSettings
from reeltune.console import log
from reeltune.data.layouts import READY_FOLDER, VIDEO_SUFFIXES, is_ready, suffix
from reeltune.data.layouts.folder import Folder, is_within, normal, pair, stem
from reeltune.data.layouts.lists import CLIP_LISTS, is_caption_list, read_lists
from reeltune.data.layouts.tables import TABLE_SUFFIXES, Columns, OtherTable, Row, read_rows
from reeltune.data.layouts.text import read_text
from reeltune.data.limits import MAX_CAPTION_BYTES, Unreadable
from reeltune.data.records import Condition
from reeltune.errors import UserError, did_you_mean

CONTROL_FOLDERS = {"control", "controls", "control_videos", "pose", "poses", "pose_videos"}
REFERENCE_FOLDERS = {"reference", "references", "reference_images", "first_frames"}
CAPTION_FOLDERS = {"captions", "prompts"}
READY_FOLDERS = {
    "image_moments": "image_latents",
    "features": "prompt_embeds",
    "mask": "prompt_attention_mask",
}


@dataclass(slots=True)
class Entry:
    path: str
    captions: list[str] = field(default_factory=list)
    repeats: int = 1
    conditions: dict[Condition, str] = field(default_factory=dict)
    ready: dict[str, str] = field(default_factory=dict)  # by the fields of `Ready`
    faults: dict[Condition, str] = field(default_factory=dict)
    reason: str | None = None
    table: str | None = None  # that lists it
    listed: bool = True


def find_entries(folder: Folder, settings: IngestSettings) -> tuple[list[Entry], dict[str, str]]:
    """An entry for everything that could be a clip, and what is wrong with each table that went unread."""
    tables, unread = _read_tables(folder, settings)
    entries = _merge([_entry(folder, name, row) for name, rows in tables.items() for row in rows])
    entries += _unlisted(folder, entries, list(tables))
    entries = _attach_ready(folder, _attach_conditions(folder, entries))
    _attach_sidecars(folder, entries, settings)
    for name, error in unread.items():
        if isinstance(error, OtherTable):
            continue
        if not any(entry.captions for entry in entries):
            raise UserError(f"{name} cannot be read: {error}.")
        log.warning("%s is not read: %s.", name, error)
    entries += [Entry(path, reason=reason) for path, reason in folder.left_out.items()]
    return sorted(entries, key=lambda entry: entry.path), {name: str(error) for name, error in unread.items()}


def _read_tables(
    folder: Folder, settings: IngestSettings
) -> tuple[dict[str, list[Row]], dict[str, Unreadable]]:
    stems = {name for path in folder.footage for name in (stem(path), normal(path))}
    own = [
        path for path in folder.files if suffix(path) in {".txt", *TABLE_SUFFIXES} and stem(path) not in stems
    ]
    siblings: dict[str, dict[str, Path]] = defaultdict(dict)
    for path in own:
        siblings[posixpath.dirname(path)][posixpath.basename(path).lower()] = folder.root / path
    lists = {p for p in own if is_caption_list(p) and siblings[posixpath.dirname(p)].keys() & CLIP_LISTS}
    names = [path for path in own if suffix(path) in TABLE_SUFFIXES or path in lists]
    if chosen := settings.layout not in ("auto", "sidecars"):
        if settings.layout not in folder.files:
            hint = did_you_mean(settings.layout, ["auto", "sidecars", *names[:100]])
            raise UserError(f"data.layout: the dataset has no file {settings.layout}.{hint}")
        names = [settings.layout]
    tables, unread, columns = {}, {}, Columns(settings.columns)
    for name in [] if settings.layout == "sidecars" else names:
        try:
            if name in lists:
                tables[name] = read_lists(folder.root / name, siblings[posixpath.dirname(name)])
            else:
                tables[name] = read_rows(folder.root / name, columns, needs_captions=not chosen)
        except Unreadable as error:
            if chosen:
                raise UserError(f"data.layout: {name} cannot be read: {error}.") from None
            unread[name] = error
    return tables, unread


def _entry(folder: Folder, table: str, row: Row) -> Entry:
    entry = Entry(row.path or table, row.captions, row.repeats, reason=row.reason, table=table)
    base = posixpath.dirname(table)
    try:
        entry.path = folder.find(row.path, base) if row.path else table
    except Unreadable as error:
        entry.reason = f"{table} lists it, but {error}"
    conditions: dict[Condition, str] = {"control": row.control, "image": row.image}
    for role, written in conditions.items():
        try:
            if written:
                entry.conditions[role] = folder.find(written, base)
        except Unreadable as error:
            entry.faults[role] = f"{written}: {error}"
    return entry


def _two_readings(path: str, first: str | None, second: str | None) -> UserError:
    return UserError(
        f"The dataset can be read in two ways: {first} and {second} describe {path} differently. "
        f"Choose with -S data.layout={first} or -S data.layout={second}."
    )


def _merge(entries: list[Entry]) -> list[Entry]:
    """Rows of one table for the same files are one clip with several captions. Tables must agree."""
    merged: dict[object, Entry] = {}
    for entry in entries:
        key = (entry.table, entry.path, entry.reason, *entry.conditions.items(), *entry.faults.items())
        first = merged.setdefault(key, entry)
        first.captions = list(dict.fromkeys(first.captions + entry.captions))
    kept, firsts = [], dict[str, Entry]()
    for entry in merged.values():
        first = firsts.setdefault(entry.path, entry)
        if first.table == entry.table:
            kept.append(entry)
        elif (first.captions, first.conditions, first.repeats) != (
            entry.captions,
            entry.conditions,
            entry.repeats,
        ):
            raise _two_readings(entry.path, first.table, entry.table)
    return kept


def _unlisted(folder: Folder, listed: list[Entry], tables: list[str]) -> list[Entry]:
    """The other files. A table speaks for its folder, so there they are left out."""
    taken = {path for entry in listed for path in (entry.path, *entry.conditions.values())}
    homes = {posixpath.dirname(table): table for table in tables}
    entries = []
    for path in folder.footage:
        if path not in taken and posixpath.dirname(path) not in taken:
            parts = path.split("/")
            table = next(filter(None, (homes.get("/".join(parts[:end])) for end in range(len(parts)))), None)
            entries.append(Entry(path, reason=table and f"it is not listed in {table}", listed=not table))
    return entries


def _attach_conditions(folder: Folder, entries: list[Entry]) -> list[Entry]:
    """Files that pair with a clip by their stem are no clips themselves."""
    loose = [entry.path for entry in entries if not entry.table]
    videos = [path for path in loose if suffix(path) in VIDEO_SUFFIXES]
    pictures = [path for path in loose if suffix(path) not in VIDEO_SUFFIXES]
    companions = CONTROL_FOLDERS | REFERENCE_FOLDERS
    clips = [e.path for e in entries if e.table or companions.isdisjoint(e.path.lower().split("/")[:-1])]
    tracks = folder.beside(".tracks.npz")
    found: dict[Condition, dict[str, str]] = {
        "control": pair(clips, videos, REFERENCE_FOLDERS) | pair(clips, loose, CONTROL_FOLDERS),
        "image": pair(clips, pictures, REFERENCE_FOLDERS),
        "tracks": {e.path: tracks[stem(e.path)] for e in entries if stem(e.path) in tracks},
    }
    for entry in entries:
        for role, partners in found.items():
            if entry.path in partners and role not in entry.faults:
                entry.conditions.setdefault(role, partners[entry.path])
    used = {path for entry in entries for path in entry.conditions.values()}
    return [entry for entry in entries if entry.table or entry.path not in used]


def _attach_ready(folder: Folder, entries: list[Entry]) -> list[Entry]:
    tensors = [path for path in folder.files if suffix(path) == ".pt"]
    latents = list(filter(is_ready, tensors))
    others = {role: pair(latents, tensors, {name}) for role, name in READY_FOLDERS.items()}
    videos = [entry.path for entry in entries if suffix(entry.path) in VIDEO_SUFFIXES]
    owners = {latent: path for path, latent in pair(videos, latents, {READY_FOLDER}).items()}
    by_path = {entry.path: entry for entry in entries}
    for latent in latents:
        if (entry := by_path.get(owners.get(latent, latent))) is None:
            entries.append(entry := Entry(latent))
        entry.ready = {role: found[latent] for role, found in others.items() if latent in found}
        entry.ready["moments"], entry.reason, entry.listed = latent, None, True
    # The scripts that write these tensors also save each video's first frame in `images`.
    stills = set(pair(latents, folder.footage, {"images"}).values())
    return [entry for entry in entries if entry.ready or entry.path not in stills]


def _attach_sidecars(folder: Folder, entries: list[Entry], settings: IngestSettings) -> None:
    beside = folder.beside(".txt", ".caption")
    apart = pair([entry.path for entry in entries], beside.values(), CAPTION_FOLDERS)
    for entry in entries:
        sidecar = beside.get(normal(entry.path)) or beside.get(stem(entry.path)) or apart.get(entry.path)
        if not sidecar or entry.reason or (entry.captions and settings.layout != "auto"):
            continue
        try:
            text = read_text(folder.root / sidecar, MAX_CAPTION_BYTES)
        except Unreadable as error:
            entry.reason = f"its caption file {sidecar} cannot be used: {error}"
            continue
        lines = text.split("\n") if settings.caption_lines == "alternatives" else [text]
        captions = [line.strip() for line in lines if line.strip()]
        if not entry.captions:
            entry.captions = captions
        elif captions and " ".join(entry.captions).split() != text.split():
            raise _two_readings(entry.path, entry.table, "sidecars")


def repeats_of(entry: Entry, settings: IngestSettings) -> int:
    """The setting for the nearest folder wins over those above it and over the table."""
    places = [place for place in settings.repeats if is_within(entry.path, place)]
    return settings.repeats[max(places, key=len)] if places else entry.repeats
