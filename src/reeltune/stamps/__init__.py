"""A version stamp per stage. A change that alters a stage's output raises the number in its file."""

from functools import cache
from pathlib import Path

FOLDER = Path(__file__).parent
STAGES = ("ingest", "bucket", "latents", "embeddings", "train", "validate", "decode", "publish")


@cache
def stamp(stage: str) -> int:
    return int((FOLDER / stage).read_text())
