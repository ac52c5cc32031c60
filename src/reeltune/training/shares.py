"""Dividing a batch among ranks, so that all of them make the same passes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Place:
    rank: int = 0
    count: int = 1

    def passes(self, items: Sequence[T], limit: int | None) -> Iterator[tuple[list[T], int]]:
        """This rank's items, at most `limit` a pass, each pass with the number of its items that count.

        Ranks wait for each other at every pass, so a short share is filled up with an item that does not.
        """
        size = self.count * limit if limit else len(items)
        for start in range(0, len(items), size):
            chunk = items[start : start + size]
            own = list(chunk[self.rank :: self.count])
            yield own + [chunk[0]] * (math.ceil(len(chunk) / self.count) - len(own)), len(own)


ALONE = Place()
