"""`reeltune.json` in a model folder: what the weights are and what made them."""

from pathlib import Path
from typing import Self

from reeltune.config.model import LatentSettings
from reeltune.config.section import Shape
from reeltune.config.train import TrainSettings
from reeltune.models.pin import PinnedModel
from reeltune.sampling.choices import commonest_bucket
from reeltune.tables import Record, read_record
from reeltune.training.fingerprint import data_digest, decisive_recipe, fingerprint, initial_digest
from reeltune.workspace.layout import Workspace

FILE = "reeltune.json"


class ModelRecord(Record):
    fingerprint: str
    base: PinnedModel
    latents: LatentSettings
    train: TrainSettings  # neutral settings are at their defaults, and `init_from` is a digest
    seed: int
    fps: float
    bucket: Shape  # the most used one, and so the default size to generate
    data_digest: str
    trained_on: list[str]  # hashes of the source files

    @classmethod
    def of(cls, ws: Workspace) -> Self:
        settings, rows, initial = ws.settings, ws.examples(), initial_digest(ws)
        examples = [row for row in rows if row.split == "train"]
        return cls(
            fingerprint=fingerprint(settings, ws.model, rows, initial=initial),
            base=ws.model,
            latents=settings.latents,
            train=TrainSettings.model_validate(decisive_recipe(settings, initial)),
            seed=settings.seed,
            fps=settings.data.fps,
            bucket=commonest_bucket(examples),
            data_digest=data_digest(examples),
            trained_on=sorted({example.source for example in examples}),
        )

    @classmethod
    def read(cls, folder: Path) -> Self:
        return read_record(folder / FILE, cls)
