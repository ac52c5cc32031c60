"""Stored records: JSON documents, and JSON Lines tables whose first line gives the format."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict

from reeltune.errors import UserError
from reeltune.files import replacing, write_json

FORMAT = 1


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")


R = TypeVar("R", bound=Record)


def check_format(found: object, supported: int, path: Path) -> None:
    if not isinstance(found, int):
        raise UserError(f"{path} has no format version, so reeltune did not write it. Move it away.")
    if found > supported:
        raise UserError(
            f"{path} has format {found}; this reeltune reads up to {supported}. Upgrade reeltune."
        )


def _require(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"{path} has not been made yet. Run `reeltune run`, or `dvc pull` in a clone.")


def write_table(path: Path, rows: Iterable[Record]) -> None:
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="\n") as file:
        file.write(json.dumps({"format": FORMAT}) + "\n")
        file.writelines(row.model_dump_json(exclude_defaults=True) + "\n" for row in rows)


def read_table(path: Path, row_type: type[R]) -> Iterator[R]:
    _require(path)
    with path.open("rb") as file:
        check_format(json.loads(file.readline()).get("format"), FORMAT, path)
        yield from map(row_type.model_validate_json, file)


def write_record(path: Path, record: Record) -> None:
    write_json(path, {"format": FORMAT, **record.model_dump(mode="json")})


def read_record(path: Path, record_type: type[R]) -> R:
    _require(path)
    fields = json.loads(path.read_bytes())
    check_format(fields.pop("format", None), FORMAT, path)
    return record_type.model_validate(fields)
