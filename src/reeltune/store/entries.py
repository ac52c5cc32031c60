"""One cache entry: a safetensors file that carries its format, its key and its tensors' checksum."""

import hashlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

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
    bare = memoryview(save(tensors))
    checksum = hashlib.sha256(bare[8 + int.from_bytes(bare[:8], "little") :]).hexdigest()
    layout = {name: list(tensor.shape) for name, tensor in sorted(tensors.items())}
    # One metadata key, because safetensors writes several in random order.
    seal = json.dumps({"format": FORMAT, "key": key, "sha256": checksum, "shapes": layout})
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
            check_format(seal["format"], FORMAT, path)
            shapes = {name: tensor["shape"] for name, tensor in header.items()}
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
            return bool((seal["key"], seal["sha256"], seal["shapes"]) == (key, checksum, shapes))
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return False
