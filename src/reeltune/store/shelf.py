"""The store's entries of one kind, and the DVC outputs that are linked to them."""

import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from reeltune.files import link_or_copy, replacing
from reeltune.store.entries import SUFFIX, entry_path, is_intact, write_entry

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Shelf:
    folder: Path

    def path(self, key: str) -> Path:
        return entry_path(self.folder / key[:2], key)

    def put(self, key: str, tensors: "dict[str, Tensor]") -> None:
        write_entry(self.path(key), key, tensors)

    def missing(self, keys: Iterable[str]) -> list[str]:
        """The keys whose entries are absent or damaged."""
        return [key for key in keys if not is_intact(self.path(key), key)]

    def refill(self, keys: Iterable[str], copies: Mapping[str, Path]) -> list[str]:
        """Take entries from `copies` (file name to path). Returns the keys that are still missing."""
        missing = []
        for key in keys:
            copy = copies.get(key + SUFFIX)
            if copy and is_intact(copy, key):
                with replacing(self.path(key)) as partial:
                    shutil.copyfile(copy, partial)
            else:
                missing.append(key)
        return missing

    def link(self, keys: Iterable[str], output: Path) -> None:
        """Make `output` a folder of exactly these entries."""
        with replacing(output) as partial:
            partial.mkdir()
            for key in keys:
                link_or_copy(self.path(key), entry_path(partial, key))
