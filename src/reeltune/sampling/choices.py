"""What to generate when the settings leave it open. Imports no torch."""

from collections import Counter
from collections.abc import Sequence

from reeltune.config.decode import DecodeSettings
from reeltune.config.section import Shape
from reeltune.data.records import Example


def prompts(settings: DecodeSettings, examples: Sequence[Example]) -> list[str]:
    validation_first = sorted(examples, key=lambda example: example.split != "val")
    return settings.prompts or list(dict.fromkeys(row.captions[0] for row in validation_first))[:2]


def commonest_bucket(examples: Sequence[Example]) -> Shape:
    """Of the videos, if there are any among the stills."""
    counts = Counter(example.bucket for example in examples)
    return max(counts, key=lambda bucket: (bucket[0] > 1, counts[bucket], bucket))
