"""The order of training batches, drawn from the manifest alone."""

import itertools
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from reeltune.config.section import Shape
from reeltune.data.records import Example
from reeltune.digests import derive_seed


def by_bucket(examples: Iterable[Example], size: int) -> list[list[Example]]:
    """Batches of one bucket each, in the order given. A bucket's last batch may be smaller."""
    buckets: dict[Shape, list[Example]] = defaultdict(list)
    for example in examples:
        buckets[example.bucket].append(example)
    return [rows[start : start + size] for rows in buckets.values() for start in range(0, len(rows), size)]


def epoch(examples: Sequence[Example], size: int, seed: int, number: int) -> list[list[Example]]:
    """Every example `repeats` times, shuffled."""
    order = random.Random(derive_seed("epoch", seed, number))
    repeated = [example for example in examples for _ in range(example.repeats)]
    order.shuffle(repeated)
    batches = by_bucket(repeated, size)
    order.shuffle(batches)
    return batches


def batch_stream(
    examples: Sequence[Example], size: int, seed: int, start: int = 0
) -> Iterator[list[Example]]:
    """Epoch after epoch, from batch number `start` on."""
    first_epoch, skipped = divmod(start, len(epoch(examples, size, seed, 0)))
    epochs = (epoch(examples, size, seed, number) for number in itertools.count(first_epoch))
    return itertools.islice(itertools.chain.from_iterable(epochs), skipped, None)
