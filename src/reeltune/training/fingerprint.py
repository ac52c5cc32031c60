"""What makes two trainings the same one."""

from collections.abc import Iterable

from reeltune.config.settings import Settings
from reeltune.data.records import Example
from reeltune.digests import digest
from reeltune.models.pin import PinnedModel
from reeltune.stamps import stamp


def data_digest(examples: Iterable[Example]) -> str:
    return digest([example.model_dump(exclude_defaults=True) for example in examples])


def fingerprint(settings: Settings, model: PinnedModel, examples: Iterable[Example]) -> str:
    """The training data, the base model and the settings that change the weights."""
    trained_on = data_digest(example for example in examples if example.split == "train")
    recipe = (settings.seed, float(settings.data.fps), settings.train.decisive())
    return digest(stamp("train"), stamp("embeddings"), model.digest, trained_on, recipe)
