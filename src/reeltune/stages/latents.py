"""Samples to VAE moments, and the path-free manifest that training depends on."""

from reeltune.console import track
from reeltune.data.records import Example, Sample
from reeltune.store.keys import latent_keys
from reeltune.tables import read_table, write_table
from reeltune.workspace import dvc
from reeltune.workspace.layout import Workspace
from reeltune.workspace.reports import StageReport


def run(ws: Workspace) -> StageReport:
    key_of = latent_keys(ws.model, ws.settings.latents)
    keyed = [(key_of(sample), sample) for sample in read_table(ws.samples, Sample)]
    samples = dict(keyed)
    if missing := ws.latent_shelf.missing(samples):
        missing = ws.latent_shelf.refill(missing, dvc.cached_files(ws.root, ws.latents))
    if missing:
        _encode(ws, {key: samples[key] for key in missing})
    ws.latent_shelf.link(samples, ws.latents)
    examples = [
        Example(
            key=key,
            source=s.video.sha256,
            bucket=s.bucket,
            captions=s.captions,
            split=s.split,
            repeats=s.repeats,
        )
        for key, s in keyed
    ]
    write_table(ws.manifest, sorted(examples, key=lambda row: (row.key, row.captions, row.repeats)))
    computed, reused = len(missing), len(samples) - len(missing)
    return StageReport(summary=f"{computed} encoded, {reused} reused", computed=computed, reused=reused)


def _encode(ws: Workspace, samples: dict[str, Sample]) -> None:
    from reeltune.data.frames import read_sample
    from reeltune.families.base import load_family

    family = load_family(ws.model_files(), ws.settings.latents)
    for key, sample in track(samples.items(), "Encoding clips", len(samples)):
        ws.latent_shelf.put(key, family.encode_video(read_sample(ws.dataset, sample)))
