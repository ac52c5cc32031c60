"""Measuring work against a baseline in the same run."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import psutil

T = TypeVar("T")


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str  # such as "× the baseline's time" or "s"
    at_most: float | None = None
    at_least: float | None = None
    details: dict[str, float | str] = field(default_factory=dict)  # what the value was computed from

    @property
    def met(self) -> bool | None:
        if self.at_most is not None:
            return self.value <= self.at_most
        return None if self.at_least is None else self.value >= self.at_least


@dataclass(frozen=True)
class Timing:
    wall: float
    cpu: float  # of this process and the children that it has waited for


def _cpu_seconds() -> float:
    times = psutil.Process().cpu_times()
    return time.process_time() + times.children_user + times.children_system


def recorded(work: Callable[..., T], timings: list[Timing]) -> Callable[..., T]:
    """`work`, adding to `timings` at each call."""

    def call(*arguments: object) -> T:
        wall, cpu = time.perf_counter(), _cpu_seconds()
        result = work(*arguments)
        timings.append(Timing(time.perf_counter() - wall, _cpu_seconds() - cpu))
        return result

    return call


def timed(work: Callable[[], object]) -> Timing:
    timings: list[Timing] = []
    recorded(work, timings)()
    return timings[0]


def alternate(
    repeats: int = 5, warm_up: bool = True, **contenders: Callable[[], object]
) -> dict[str, Timing]:
    """Median timings. The contenders take turns, so that a busy spell slows them all alike."""
    rounds = [{name: timed(work) for name, work in contenders.items()} for _ in range(warm_up + repeats)]
    kept = {name: [timings[name] for timings in rounds[warm_up:]] for name in contenders}
    return {
        name: Timing(statistics.median(t.wall for t in runs), statistics.median(t.cpu for t in runs))
        for name, runs in kept.items()
    }
