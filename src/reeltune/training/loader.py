"""Turning manifest rows into batches of cached tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch.nn.utils.rnn import pad_sequence

from reeltune.data.records import Example
from reeltune.families.base import Batch, Tensors
from reeltune.store.entries import entry_path, read_entry
from reeltune.store.keys import text_keys
from reeltune.workspace.layout import Workspace


@dataclass(frozen=True)
class Loader:
    latents: Path
    captions: Path
    text_key: Callable[[str], str]
    fps: float

    @classmethod
    def of(cls, ws: Workspace) -> Self:
        return cls(ws.latents, ws.captions, text_keys(ws.model), ws.settings.data.fps)

    def load(self, examples: Sequence[Example], texts: Sequence[str], device: torch.device) -> Batch:
        videos = [read_entry(entry_path(self.latents, example.key)) for example in examples]
        captions = [read_entry(entry_path(self.captions, self.text_key(text))) for text in texts]
        return Batch(collate(videos, device), collate(captions, device), examples[0].bucket, self.fps)


def collate(entries: Sequence[Tensors], device: torch.device) -> Tensors:
    """Stack entries, zero-padding each tensor's first dimension to the longest."""
    stacked = {
        name: pad_sequence([entry[name] for entry in entries], batch_first=True) for name in entries[0]
    }
    return {name: tensor.to(device, non_blocking=True) for name, tensor in stacked.items()}
