"""Turning manifest rows into batches of cached tensors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from reeltune.data.records import Example, Sample
from reeltune.families.base import Batch, Tensors
from reeltune.store.entries import entry_path, read_entry
from reeltune.store.keys import text_keys
from reeltune.tables import read_table
from reeltune.workspace.layout import Workspace

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Loader:
    latents: Path
    captions: Path
    text_key: Callable[[str], str]
    fps: float
    samples: Path | None = None  # the table that knows the clips' names; only messages use it

    @classmethod
    def of(cls, ws: Workspace) -> Self:
        return cls(ws.latents, ws.captions, text_keys(ws.model), ws.settings.data.fps, ws.samples)

    def load(self, examples: Sequence[Example], texts: Sequence[str], device: torch.device) -> Batch:
        videos = [read_entry(entry_path(self.latents, example.key)) for example in examples]
        captions = [read_entry(entry_path(self.captions, self.text_key(text))) for text in texts]
        return Batch(collate(videos, device), collate(captions, device), examples[0].bucket, self.fps)

    def clip_names(self, sources: Iterable[str]) -> str:
        """The files that have these hashes, for a message."""
        return ", ".join(sorted({self._paths.get(source, f"the file {source[:12]}") for source in sources}))

    @cached_property
    def _paths(self) -> dict[str, str]:
        rows = read_table(self.samples, Sample) if self.samples and self.samples.exists() else ()
        return {row.source: row.clip for row in rows}


def collate(entries: Sequence[Tensors], device: torch.device) -> Tensors:
    """Stack entries, zero-padding each tensor's first dimension to the longest."""
    stacked = {
        name: pad_sequence([entry[name] for entry in entries], batch_first=True) for name in entries[0]
    }
    return {name: tensor.to(device, non_blocking=True) for name, tensor in stacked.items()}


def mapped(batch: Batch, change: Callable[[Tensor], Tensor]) -> Batch:
    video, text = ({name: change(t) for name, t in part.items()} for part in (batch.video, batch.text))
    return replace(batch, video=video, text=text)
