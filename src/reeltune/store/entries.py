"""One cache entry: a safetensors file that carries its format and a checksum of its key and content."""

import hashlib
import json
import os
from io import BytesIO
from pathlib import Path
from typing import IO, TYPE_CHECKING

from reeltune.files import replacing
from reeltune.tables import check_format

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 1
SUFFIX = ".safetensors"


def entry_path(folder: Path, key: str) -> Path:
    return folder / f"{key}{SUFFIX}"


def write_entry(path: Path, key: str, tensors: "dict[str, Tensor]") -> None:
    from safetensors.torch import save

    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    bare = BytesIO(save(tensors))
    header = json.loads(bare.read(int.from_bytes(bare.read(8), "little")))
    # One metadata key, because safetensors writes several in random order.
    seal = json.dumps({"format": FORMAT, "sha256": _checksum(FORMAT, key, header, bare)})
    with replacing(path) as partial:
        partial.write_bytes(save(tensors, {"reeltune": seal}))


def read_entry(path: Path) -> "dict[str, Tensor]":
    from safetensors.torch import load

    return load(path.read_bytes())


def is_intact(path: Path, key: str) -> bool:
    """Whether the file is there, whole and the entry for `key`. Needs no torch."""
    try:
        with path.open("rb") as file:
            length = min(int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size)
            header = json.loads(file.read(length))
            seal = json.loads(header.pop("__metadata__")["reeltune"])
            if seal["sha256"] != _checksum(seal["format"], key, header, file):
                return False
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return False
    check_format(seal["format"], FORMAT, path)
    return True


def _checksum(version: int, key: str, header: object, data: IO[bytes]) -> str:
    """Covers the tensors' names, types and shapes as well as their bytes."""
    checksum = hashlib.sha256(json.dumps([version, key, header], sort_keys=True).encode())
    while chunk := data.read(1 << 20):
        checksum.update(chunk)
    return checksum.hexdigest()
