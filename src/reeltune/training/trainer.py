"""A model made ready to train, and its step."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from reeltune.config.train import TrainSettings
from reeltune.console import log
from reeltune.digests import derive_seed
from reeltune.families.base import Batch, Objective, Tensors
from reeltune.training import activations
from reeltune.training.average import Average
from reeltune.training.feed import Pass, Step
from reeltune.training.frozen import shrink_frozen
from reeltune.training.memory import free_bytes
from reeltune.training.optimiser import Optimiser
from reeltune.training.parallel import Parallel
from reeltune.training.precision import autocast
from reeltune.training.recompute import Mode, Recomputation
from reeltune.training.trainable import trainable_weights

T = TypeVar("T")

USABLE_MEMORY = 0.8  # the rest is for fragmentation, kernels' scratch space and samples unlike the probe


@dataclass(frozen=True)
class Stepped:
    """Still on the device: reading either tensor waits for it."""

    losses: Tensor  # of this rank's samples
    grad_norm: Tensor


class Trainer:
    def __init__(
        self,
        objective: Objective,
        recipe: TrainSettings,
        seed: int,
        parallel: Parallel,
        dtype: torch.dtype,
        largest: Batch,
    ) -> None:
        self.objective, self.recipe, self.seed = objective.train(), recipe, seed
        self.parallel, self.device, self.dtype = parallel, parallel.device, dtype
        self._adapters = [layer for layer in objective.modules() if isinstance(layer, LoraLayer)]
        shrink_frozen(objective, recipe)
        if not parallel.is_sharded:  # else each block goes to the device as it is sharded
            objective.to(self.device)
        self.recomputation = Recomputation(objective.blocks(), recipe.compile)
        self.recomputation.use(self._checkpointing(largest))
        self.model = parallel.prepare(objective)
        self.weights = trainable_weights(objective)
        self.optimiser = Optimiser(self.weights, recipe, parallel.accelerator, dtype)
        self.average = Average(self.weights, recipe.ema_decay)

    def step(self, step: Step) -> Stepped:
        losses = self._gradients_within_memory(step)
        # A bad clip would halve fp16's loss scale once an epoch, until all gradients underflowed.
        is_spoilt = self.dtype == torch.float16 and self.parallel.anyone(not losses.isfinite().all())
        grad_norm = self.optimiser.skip() if is_spoilt else self.optimiser.step(step.number)
        self.average.update(step.number)
        return Stepped(losses, grad_norm)

    def evaluate(self, compute: Callable[[], T]) -> T:
        """Call `compute` while the objective holds the weights that would be exported."""
        with torch.no_grad(), self.average.in_use():
            return self.model(compute) if self.parallel.is_sharded else compute()

    def exported_weights(self) -> Tensors:
        """In host memory on the first rank."""
        networks = tuple(f"{name}." for name in self.objective.networks if self.recipe.mode == "full")
        rest = {
            name: value for name, value in self.objective.state_dict().items() if name.startswith(networks)
        }
        return self.parallel.whole(rest | self.weights | self.average.values)

    def _gradients_within_memory(self, step: Step) -> Tensor:
        try:
            return self._gradients(step)
        except torch.OutOfMemoryError:
            may_retry = self.recipe.gradient_checkpointing == "auto" and self.parallel.place.count == 1
            if not may_retry or set(self.recomputation.modes) <= {"full"}:
                raise
        log.warning("Step %d ran out of memory. From here on, every block is recomputed.", step.number)
        self.recomputation.use(["full"] * len(self.recomputation.modes))
        self.objective.zero_grad()
        return self._gradients(step)

    def _gradients(self, step: Step) -> Tensor:
        self._seed_dropout(step.number)
        losses = []
        for part in step.passes:
            with self.parallel.accumulating(self.model, part is step.passes[-1]), self._without_upcasts():
                own = self._losses(part)
                # Ranks average their gradients, and the whole is to be the mean over the step's samples.
                self.optimiser.backward(own.sum() * self.parallel.place.count / step.size)
            losses.append(own.detach())
        return torch.cat(losses)

    def _losses(self, part: Pass) -> Tensor:
        generators = [draw.generator for draw in part.draws]
        with autocast(self.device, self.dtype):
            losses: Tensor = self.model(lambda: self.objective(part.batch, part.levels, generators).total)
        return losses[: part.counted]

    def _seed_dropout(self, number: int) -> None:
        """Layers that draw from the global generators repeat their draws after a resume too."""
        seed = derive_seed("dropout", self.seed, number, self.parallel.place.rank)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    @contextmanager
    def _without_upcasts(self) -> Iterator[None]:
        """peft copies each adapter's input to float32, only for autocast to copy it back and keep that."""
        for layer in self._adapters:
            vars(layer)["cast_input_dtype_enabled"] = False
        try:
            yield
        finally:
            for layer in self._adapters:
                vars(layer)["cast_input_dtype_enabled"] = True

    def _checkpointing(self, largest: Batch) -> list[Mode]:
        chosen, count = self.recipe.gradient_checkpointing, len(self.objective.blocks())
        if chosen != "auto":
            return [chosen] * count
        if self.parallel.is_sharded:  # the whole model, which the probe needs, may not fit
            return ["selective"] * count
        with self._without_upcasts():
            footprints = activations.measure(self.objective, largest, self.dtype)
        # Still to come: gradients and two moments, the average, and DDP's buckets.
        copies = 3 + bool(self.recipe.ema_decay) + (self.parallel.place.count > 1)
        to_come = copies * sum(weight.nbytes for weight in trainable_weights(self.objective).values())
        budget = USABLE_MEMORY * (free_bytes(self.device, self.recipe.processes) - to_come)
        modes = activations.cheapest_modes(footprints, budget)
        if set(modes) - {"off"}:
            counts = ", ".join(f"{mode} in {blocks}" for mode, blocks in Counter(modes).items())
            log.info("Gradient checkpointing, to fit the memory: %s of %d blocks.", counts, count)
        return modes
