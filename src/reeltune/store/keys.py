"""A key hashes what determines a tensor, and nothing else."""

from collections.abc import Callable

from reeltune.config.model import LatentSettings
from reeltune.data.records import Sample
from reeltune.digests import digest
from reeltune.models.pin import PinnedModel
from reeltune.stamps import stamp


def latent_keys(model: PinnedModel, settings: LatentSettings) -> Callable[[Sample], str]:
    encoder = digest("latents", stamp("latents"), model.video_digest, settings.decisive())
    return lambda sample: digest(encoder, sample.identity())


def text_keys(model: PinnedModel) -> Callable[[str], str]:
    encoder = digest("text", stamp("embeddings"), model.text_digest)
    return lambda text: digest(encoder, text)
