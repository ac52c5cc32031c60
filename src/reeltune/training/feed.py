"""Each step's samples, read ahead in a thread and copied to the device without waiting."""

import itertools
import math
import time
from collections import defaultdict, deque
from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from reeltune.config.train import TrainSettings
from reeltune.data.batches import batch_stream
from reeltune.data.records import Example
from reeltune.families.base import Batch, Objective
from reeltune.side_thread import side_thread
from reeltune.training.draws import Draw, draw, noise_levels
from reeltune.training.loader import CPU, Loader, mapped
from reeltune.training.shares import Place

STEPS_AHEAD = 2


@dataclass(frozen=True)
class Pass:
    """What one rank runs at once."""

    draws: list[Draw]
    counted: int  # the draws after these only keep the rank in step with the others
    batch: Batch
    levels: Tensor


@dataclass(frozen=True)
class Step:
    number: int  # counted from 1
    size: int  # samples, over all ranks
    passes: list[Pass]
    waited: float = 0  # seconds for which the loop stood still until it was read


@dataclass(frozen=True)
class Feed:
    examples: Sequence[Example]
    loader: Loader
    objective: Objective
    recipe: TrainSettings
    seed: int
    place: Place
    device: torch.device

    def steps(self, done: int) -> Generator[Step, None, None]:
        """The steps after the first `done`. Each follows from its number, so there is no position to save."""
        batches = batch_stream(self.examples, self.recipe.batch_size, self.seed, done)
        numbered = zip(range(done + 1, self.recipe.steps + 1), batches, strict=False)
        with side_thread("feed") as reader:
            reads = (reader.submit(self._read, number, rows) for number, rows in numbered)
            ahead = deque(itertools.islice(reads, STEPS_AHEAD))
            while ahead:
                asked = time.perf_counter()
                step = ahead.popleft().result()
                waited = time.perf_counter() - asked
                ahead.extend(itertools.islice(reads, 1))
                passes = [replace(part, batch=mapped(part.batch, self._copy)) for part in step.passes]
                yield replace(step, passes=passes, waited=waited)

    def largest(self) -> Batch:
        """A pass that needs as much memory as any."""
        example = max(self.examples, key=lambda row: (math.prod(row.bucket), max(map(len, row.captions))))
        share = math.ceil(self.recipe.batch_size / self.place.count)
        size = min(share, self.recipe.micro_batch_size or share)
        return self.loader.load([example] * size, [max(example.captions, key=len)] * size, self.device)

    def _read(self, number: int, rows: list[Example]) -> Step:
        draws = [draw(row, self.seed, number, i, self.recipe.caption_dropout) for i, row in enumerate(rows)]
        quantiles = torch.tensor([sample.quantile for sample in draws])
        levels = noise_levels(quantiles, rows[0].bucket, self.objective, self.recipe)
        passes = [
            Pass([draws[i] for i in own], counted, self._load([draws[i] for i in own]), levels[own])
            for group in self._side_by_side(draws, levels)
            for own, counted in self.place.passes(group, self.recipe.micro_batch_size)
        ]
        return Step(number, len(rows), passes)

    def _side_by_side(self, draws: list[Draw], levels: Tensor) -> list[list[int]]:
        """Groups of samples that ranks may run at the same time. Shards are gathered block by block."""
        is_sharded = self.recipe.parallelism == "fsdp" and self.place.count > 1
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for i, level in enumerate(levels.tolist()):
            groups[self.objective.route(level, draws[i].generator) if is_sharded else None].append(i)
        return list(groups.values())

    def _load(self, draws: list[Draw]) -> Batch:
        batch = self.loader.load([d.example for d in draws], [d.caption for d in draws], CPU)
        if self.device.type != "cuda":
            return batch
        with torch.cuda.device(self.device):  # a new thread would open a context on the first GPU
            return mapped(batch, Tensor.pin_memory)

    def _copy(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=True)
