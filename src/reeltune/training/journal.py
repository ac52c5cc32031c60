"""What has happened in a training so far: its curves, its skipped steps and its best validation."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from pydantic import ConfigDict

from reeltune.console import log
from reeltune.errors import UserError
from reeltune.tables import Record
from reeltune.training.feed import Step
from reeltune.training.loader import Loader
from reeltune.training.schedule import learning_rate
from reeltune.training.trainer import Stepped, Trainer

SKIPS_TO_GIVE_UP, WITHIN_STEPS = 10, 20

Report = Callable[[int, Mapping[str, float]], None]


class Progress(Record):
    """The part of a checkpoint that is not tensors."""

    model_config = ConfigDict(frozen=False)

    step: int = 0
    history: dict[int, dict[str, float]] = {}
    unlogged: list[tuple[float, float]] = []  # the loss and gradient norm of each step since the last point
    skipped: list[int] = []
    best: tuple[int, float] | None = None  # the step and its validation loss
    validations_since_best: int = 0
    loss_scaler: dict[str, Any] = {}

    def rows(self) -> list[dict[str, float]]:
        return [{"step": step, **metrics} for step, metrics in sorted(self.history.items())]

    def latest(self, name: str) -> float | None:
        return next((row[name] for row in reversed(self.history.values()) if name in row), None)


class Journal:
    """Every rank keeps the same one. Losses stay on the device until something needs them."""

    def __init__(self, progress: Progress, trainer: Trainer, loader: Loader, report: Report) -> None:
        self.progress, self.trainer, self.loader, self.report = progress, trainer, loader, report
        self._unread: list[tuple[int, list[str], Stepped]] = []
        for step, metrics in progress.history.items():
            report(step, metrics)

    @property
    def is_out_of_patience(self) -> bool:
        return self.progress.validations_since_best >= (self.trainer.recipe.patience or math.inf)

    def note(self, step: Step, stepped: Stepped) -> None:
        sources = [draw.example.source for part in step.passes for draw in part.draws[: part.counted]]
        self._unread.append((step.number, sources, stepped))
        self.progress.step = step.number
        if len(self._unread) >= WITHIN_STEPS:
            self.catch_up()

    def catch_up(self) -> None:
        """Read the losses of the steps noted so far, from all ranks."""
        unread, self._unread = self._unread, []
        if not unread:
            return
        losses = torch.cat([stepped.losses for *_, stepped in unread]).tolist()
        norms = torch.stack([stepped.grad_norm for *_, stepped in unread]).tolist()
        samples = [(number, source) for number, sources, _ in unread for source in sources]
        by_step = defaultdict(list)
        for (number, source), loss in self.trainer.parallel.gather(list(zip(samples, losses, strict=True))):
            by_step[number].append((source, loss))
        for (number, *_), norm in zip(unread, norms, strict=True):
            self._judge(number, by_step[number], norm)

    def last_step_was_sound(self) -> bool:
        """Checkpoints of a model that has broken down must not push out the good ones."""
        self.catch_up()
        return self.progress.step not in self.progress.skipped[-1:]

    def log_losses(self) -> None:
        """Add a point to the curves: the means since the last one."""
        self.catch_up()
        if self.progress.unlogged:
            loss, norm = map(statistics.fmean, zip(*self.progress.unlogged, strict=True))
            rate = learning_rate(self.progress.step, self.trainer.recipe)
            self._record({"train_loss": loss, "grad_norm": norm, "lr": rate})
            self.progress.unlogged = []

    def log_validation(self, metrics: Mapping[str, float]) -> bool:
        """Returns whether these are the best yet. The untrained model does not compete."""
        progress, loss = self.progress, metrics["val_loss"]
        self._record({name: value for name, value in metrics.items() if math.isfinite(value)})
        if not progress.step:
            return False
        is_best = loss < (progress.best[1] if progress.best else math.inf)
        if is_best:
            progress.best = (progress.step, loss)
        progress.validations_since_best = 0 if is_best else progress.validations_since_best + 1
        return is_best

    def _record(self, metrics: Mapping[str, float]) -> None:
        self.progress.history.setdefault(self.progress.step, {}).update(metrics)
        self.report(self.progress.step, metrics)

    def _judge(self, number: int, losses: list[tuple[str, float]], norm: float) -> None:
        if math.isfinite(norm):
            self.progress.unlogged.append((statistics.fmean(loss for _, loss in losses), norm))
            return
        culprits = [source for source, loss in losses if not math.isfinite(loss)]
        if not culprits and self.trainer.optimiser.scaler.get_scale() > 1:
            return  # fp16 is finding its loss scale
        clips = self.loader.clip_names(culprits or [source for source, _ in losses])
        fault = f"the {'loss' if culprits else 'gradient'} of {clips} is not finite"
        if self.trainer.parallel.is_first:
            log.warning("Step %d was skipped: %s.", number, fault)
        self.progress.skipped.append(number)
        recent = sum(step > number - WITHIN_STEPS for step in self.progress.skipped[-WITHIN_STEPS:])
        if recent >= min(SKIPS_TO_GIVE_UP, self.trainer.recipe.steps):
            raise UserError(
                f"Training gave up at step {number} after skipping {recent} steps; in the last, {fault}. "
                "Its checkpoints are kept. Take those clips out if the same ones recur; "
                "otherwise lower train.lr, or use train.precision: bf16 or fp32."
            )
