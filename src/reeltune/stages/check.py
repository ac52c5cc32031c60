"""A rehearsal of the costly stages on the largest sample. It is no part of the graph, and has no outputs."""

import math

from reeltune.console import log
from reeltune.data.ready import text_names
from reeltune.data.records import Example, Sample
from reeltune.errors import UserError
from reeltune.stages import embeddings, latents
from reeltune.store.keys import latent_keys, text_keys
from reeltune.tables import read_table
from reeltune.training import forecast
from reeltune.training.ranks import rank_count, together
from reeltune.training.trial import clear_device, try_step, try_vae
from reeltune.workspace.layout import Workspace

COPIES = 2  # of each entry: the store's, and that in DVC's cache


def check(ws: Workspace) -> forecast.Forecast:
    """Needs the `bucket` stage's samples. What it encodes stays in the store for the run."""
    key_of, text_key_of, recipe = (
        latent_keys(ws.model, ws.settings.latents),
        text_keys(ws.model),
        ws.settings.train,
    )
    samples = list(read_table(ws.samples, Sample))
    largest = max(samples, key=lambda row: (math.prod(row.bucket), max(map(len, text_names(row)))))
    key, text = key_of(largest), max(text_names(largest), key=len)
    log.info("Trying %s in the bucket %s.", largest.clip, "×".join(map(str, largest.bucket)))
    _encode(ws, key, largest, text_key_of(text), text)

    example = Example(key=key, source=largest.source, bucket=largest.bucket, captions=[text], split="train")
    trials = together(ws, try_step, example.model_dump(mode="json"), text_key_of(text))
    step, vae = max(trials, key=lambda trial: trial["peak_bytes"]), try_vae(ws, key, largest)

    sizes = {key_of(row): math.prod(row.bucket) / math.prod(largest.bucket) for row in samples}
    clips_to_come = sum(size for key, size in sizes.items() if not ws.latent_shelf.path(key).exists())
    texts = {text_key_of(name) for row in samples for name in text_names(row)}
    texts_to_come = sum(not ws.text_shelf.path(key).exists() for key in texts)
    entry_bytes = clips_to_come * ws.latent_shelf.path(key).stat().st_size
    text_bytes = texts_to_come * ws.text_shelf.path(text_key_of(text)).stat().st_size
    expected = forecast.Forecast(
        bucket=largest.bucket,
        step_seconds=step["seconds"],
        training_memory_bytes=step["peak_bytes"],
        decoding_memory_bytes=vae["peak_bytes"],
        memory_bytes=step["total_bytes"],
        cache_bytes=round(COPIES * (entry_bytes + text_bytes)),
        checkpoint_bytes=forecast.checkpoint_bytes(recipe, step["trained_bytes"]),
        free_disk_bytes=forecast.free_disk_bytes(ws),
        encoding_seconds=clips_to_come * vae["encode_seconds"] / rank_count(ws),
        training_seconds=forecast.training_seconds(ws.settings, samples, step["seconds"]),
    )
    return forecast.with_warnings(expected, recipe, step)


def _encode(ws: Workspace, key: str, sample: Sample, text_key: str, text: str) -> None:
    embeddings.fill(ws, dict.fromkeys(ws.text_shelf.missing([text_key]), text))
    clear_device()
    if failures := latents.fill(ws, dict.fromkeys(ws.latent_shelf.missing([key]), sample)):
        raise UserError(f"{sample.clip} cannot be encoded: {failures[key]}. Take it out and check again.")
    clear_device()
