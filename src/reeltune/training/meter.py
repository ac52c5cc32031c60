"""Speed and memory. They differ from run to run, so they go to MLflow only."""

import time

import torch

from reeltune.training.feed import Step
from reeltune.training.memory import GIB, peak_bytes


class Meter:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.restart()

    def restart(self) -> None:
        self._started, self._samples, self._waited = time.perf_counter(), 0, 0.0

    def count(self, step: Step) -> None:
        self._samples += step.size
        self._waited += step.waited

    def read(self) -> dict[str, float]:
        """The figures since the last restart. Call it when the device has caught up."""
        seconds = time.perf_counter() - self._started
        figures = {
            "speed/samples_per_second": self._samples / seconds,
            "speed/data_wait_share": self._waited / seconds,
            "speed/peak_memory_gib": peak_bytes(self.device) / GIB,
        }
        self.restart()
        return figures
