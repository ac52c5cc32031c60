"""Tables of clips, recognised by their columns and shape."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from reeltune.config.data import MAX_REPEATS, Role
from reeltune.data.layouts import PICTURE_SUFFIXES, is_footage, suffix
from reeltune.data.layouts.text import read_text
from reeltune.data.limits import MAX_ROWS, MAX_TABLE_BYTES, Unreadable

TABLE_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet"}
HEADER_WITHIN = 30  # rows
USUAL_COLUMNS: dict[Role, tuple[str, ...]] = {
    "path": (
        *("file_name", "media_path", "video_path", "file_path", "video", "video_file_name", "path", "file"),
        *("clip", "image_path", "image"),
    ),
    "caption": ("caption", "captions", "text", "prompt", "prompts"),
    "control": ("control_video", "control_path", "control_file_path", "reference_path", "control", "pose"),
    "image": ("reference_image",),
    "repeats": ("repeats", "num_repeats"),
}

Cells = Mapping[str, Any]


@dataclass(slots=True)
class Row:
    """A clip as its table describes it."""

    path: str
    captions: list[str] = field(default_factory=list)
    control: str = ""
    image: str = ""
    repeats: int = 1
    reason: str | None = None


class OtherTable(Unreadable):
    """A sound table whose columns say nothing of clips and captions."""


@lru_cache(maxsize=1024)
def _bare(column: str) -> str:
    return re.sub(r"[\W_]", "", column).casefold() or column.strip()


class Columns:
    """The names that each role goes by, whatever their case and spacing."""

    def __init__(self, chosen: Mapping[Role, str]) -> None:
        usual = {
            role: [name for name in names if name not in chosen.values()]
            for role, names in USUAL_COLUMNS.items()
        }
        given = {role: [name] for role, name in chosen.items()}
        self.names = {role: list(map(_bare, names)) for role, names in (usual | given).items()}
        self.known = {name for names in self.names.values() for name in names}

    def among(self, header: list[str], role: Role) -> list[str]:
        return [column for name in self.names[role] for column in header if _bare(column) == name]


def read_rows(path: Path, columns: Columns, needs_captions: bool) -> list[Row]:
    records = list(itertools.islice(_records(path, columns), MAX_ROWS + 1))
    if len(records) > MAX_ROWS:
        raise Unreadable(f"it has more rows than the limit of {MAX_ROWS:,}; split the dataset")
    header = list(dict.fromkeys(column for record in records for column in record))
    roles = {role: columns.among(header, role) for role in USUAL_COLUMNS}
    if not roles["path"] or (needs_captions and not roles["caption"]):
        found = ", ".join(filter(None, header[:12]))[:200] or "none"
        raise OtherTable(
            f"it has no known {'caption' if roles['path'] else 'path'} column (found: {found}); "
            "name them with data.columns={path: NAME, caption: NAME}"
        )
    return [row for record in records if (row := _row(record, roles))]


def _texts(cell: Any) -> list[str]:
    if isinstance(cell, list):
        return [text for item in cell for text in _texts(item)]
    if isinstance(cell, dict):  # Hugging Face's media cells
        return _texts(cell.get("path"))
    if cell is None or cell != cell:  # pandas writes NaN for an empty cell
        return []
    text = str(cell).strip().encode(errors="replace").decode()  # JSON can hold half a surrogate pair
    return [text] if text else []


def _row(record: Cells, roles: Mapping[Role, list[str]]) -> Row | None:
    def first(role: Role) -> str:
        values = [text for column in roles[role] for text in _texts(record.get(column))]
        return next(filter(is_footage, values), values[0] if values else "")

    said = {column: texts for column in roles["caption"] if (texts := _texts(record.get(column)))}
    captions = next(iter(said.values()), [])
    if rival := next((column for column, texts in said.items() if texts != captions), None):
        raise Unreadable(
            f"it has captions in both {next(iter(said))} and {rival}; "
            "choose with data.columns={caption: NAME}"
        )
    if not (path := first("path")):
        return Row("", captions, reason="its row names no file") if captions else None
    others = (text for column in roles["path"] for text in _texts(record.get(column)) if text != path)
    picture = next((text for text in others if suffix(text) in PICTURE_SUFFIXES), "")  # {video, image}
    row = Row(path, captions, first("control"), first("image") or picture)
    repeats = re.fullmatch(r"(\d{1,9})([.,]0{1,2})?", written := first("repeats") or "1")
    if record.get(""):
        row.reason = "its row has more cells than the header; put quotes around the caption"
    elif repeats and 1 <= int(repeats[1]) <= MAX_REPEATS:
        row.repeats = int(repeats[1])
    else:
        row.reason = f"its repeats, {written[:20]}, is not a whole number from 1 to {MAX_REPEATS}"
    return row


def _records(path: Path, columns: Columns) -> Iterator[Cells]:
    if suffix(path.name) == ".parquet":
        return _parquet(path, columns)
    text = read_text(path, MAX_TABLE_BYTES)
    return _json(text, columns) if "json" in suffix(path.name) else _delimited(text, columns)


def _parquet(path: Path, columns: Columns) -> Iterator[Cells]:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            if file.metadata.num_rows > MAX_ROWS:
                raise Unreadable(f"it has more rows than the limit of {MAX_ROWS:,}; split the dataset")
            header = file.schema_arrow.names
            yield dict.fromkeys(header)
            for batch in file.iter_batches(1024, columns=[c for c in header if _bare(c) in columns.known]):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise Unreadable(f"it is not valid Parquet: {error}") from None


def _documents(text: str) -> Iterator[Any]:
    """One JSON document, or several in a row as JSON Lines has them."""
    decoder, gap, position = json.JSONDecoder(strict=False), re.compile(r"\s*"), 0
    while (match := gap.match(text, position)) and match.end() < len(text):
        try:
            document, position = decoder.raw_decode(text, match.end())
        except json.JSONDecodeError as error:
            raise Unreadable(f"it is not valid JSON at line {error.lineno}: {error.msg}") from None
        except (RecursionError, ValueError):
            raise Unreadable("it is JSON with nesting or numbers too large to read") from None
        yield document


def _json(text: str, columns: Columns) -> Iterator[Cells]:
    path, caption = columns.names["path"][0], columns.names["caption"][0]
    for document in _documents(text):
        if isinstance(document, list):
            yield from (item for item in document if isinstance(item, dict))
        elif not isinstance(document, dict):
            continue
        elif columns.among(list(document), "path"):
            yield document
        elif any(map(is_footage, document)):  # a map from file name to captions
            for name, value in document.items():
                if isinstance(value, dict):
                    yield {**value, path: name}
                elif isinstance(value, str | list):
                    yield {path: name, caption: value}
        else:  # perhaps {"clips": [...]}
            lists = [value for value in document.values() if isinstance(value, list)]
            yield from [item for items in lists for item in items if isinstance(item, dict)] or [document]


def _header(text: str, columns: Columns) -> tuple[int, str, list[str]]:
    """The line, delimiter and cells of the row that names the most known columns."""
    csv.field_size_limit(MAX_TABLE_BYTES)
    candidates = [
        (
            number,
            delimiter,
            [c.strip() for c in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))],
        )
        for number, line in enumerate(itertools.islice(io.StringIO(text or "\n"), HEADER_WITHIN))
        for delimiter in ",;\t|"
    ]
    return max(
        candidates, key=lambda c: (sum(_bare(cell) in columns.known for cell in c[2]), -c[0], len(c[2]))
    )


def _delimited(text: str, columns: Columns) -> Iterator[Cells]:
    """Cells beyond the header come under the column ""."""
    start, delimiter, header = _header(text, columns)
    named = [_bare(cell) for cell in header if _bare(cell) in columns.known]
    if len(set(named)) < len(named):
        raise Unreadable(f"it names a column twice on line {start + 1}; rename one")
    yield dict.fromkeys(header)
    if not named:
        return
    for cells in _split(text, start + 1, delimiter):
        if [cell.strip() for cell in cells] != header:
            yield dict(zip(header, cells, strict=False)) | {"": "".join(cells[len(header) :]).strip()}


def _split(text: str, skipped: int, delimiter: str) -> list[list[str]]:
    def parse(**dialect: Any) -> Iterator[list[str]]:
        lines = itertools.islice(io.StringIO(text), skipped, skipped + 10 * MAX_ROWS)
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, **dialect)

    try:
        return list(parse(strict=True))
    except csv.Error:
        pass
    # Written by hand or by a script that does not quote. Sound as long as no quote swallows a line.
    rows = list(parse(quoting=csv.QUOTE_NONE) if delimiter == "\t" else parse())
    for number, cells in enumerate(rows, skipped + 1):
        if any("\n" in cell for cell in cells):
            raise Unreadable(
                f'it has a quote that is not closed, from line {number} on; write " in a cell as ""'
            )
    return rows
