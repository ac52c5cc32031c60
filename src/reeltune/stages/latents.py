"""Samples to VAE moments, and the path-free manifest that training depends on."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from reeltune.data.findings import log_set_aside
from reeltune.data.plan import check_enough
from reeltune.data.ready import text_names
from reeltune.data.records import Example, Sample, SetAside
from reeltune.store.keys import latent_keys
from reeltune.tables import read_table, write_table
from reeltune.training.ranks import spread
from reeltune.workspace import dvc
from reeltune.workspace.layout import Workspace
from reeltune.workspace.reports import StageReport


def run(ws: Workspace) -> StageReport:
    key_of = latent_keys(ws.model, ws.settings.latents)
    keyed = [(key_of(sample), sample) for sample in read_table(ws.samples, Sample)]
    samples = dict(keyed)
    if missing := ws.latent_shelf.missing(samples):
        missing = ws.latent_shelf.refill(missing, dvc.cached_files(ws.root, ws.latents))
    failures = fill(ws, {key: samples[key] for key in missing})

    reasons = {sample.clip: failures[key] for key, sample in keyed if key in failures}
    lost = [SetAside(path=path, reason=reason) for path, reason in reasons.items()]
    kept = [(key, sample) for key, sample in keyed if sample.clip not in reasons]
    log_set_aside(lost)
    check_enough(
        [sample for _, sample in kept], [*lost, *read_table(ws.set_aside, SetAside)], ws.settings.data
    )
    write_table(ws.undecodable, lost)

    keys = {key for key, _ in kept}
    ws.latent_shelf.link(keys, ws.latents)
    examples = [_example(key, sample) for key, sample in kept]
    write_table(ws.manifest, sorted(examples, key=lambda row: (row.key, row.captions, row.repeats)))
    computed = len(keys.intersection(missing))
    reused = len(keys) - computed
    summary = f"{computed} encoded, {reused} reused" + (f", {len(lost)} set aside" if lost else "")
    return StageReport(summary=summary, computed=computed, reused=reused)


def _example(key: str, sample: Sample) -> Example:
    return Example(
        key=key,
        source=sample.source,
        bucket=sample.bucket,
        captions=text_names(sample),
        split=sample.split,
        repeats=sample.repeats,
    )


def fill(ws: Workspace, samples: Mapping[str, Sample]) -> dict[str, str]:
    """Encode samples into the store under their keys. Returns the reason for each key that failed."""
    clips: dict[object, dict[str, Any]] = defaultdict(dict)
    for key, sample in sorted(samples.items(), key=lambda item: item[1].start):
        # The windows of one clip stay together, so that it is decoded once.
        hashes = [(role, file.sha256) for role, file in sample.files().items()]
        clips[sample.bucket, *hashes][key] = sample.model_dump(mode="json")
    return {
        key: reason for share in spread(ws, _encode, list(clips.values())) for key, reason in share.items()
    }


def _encode(ws: Workspace, rows: list[dict[str, Any]]) -> dict[str, str]:
    from reeltune.data.ingest import check_unchanged
    from reeltune.data.workers import worker_count
    from reeltune.store.encoding import encode_clips

    def family() -> Any:
        from reeltune.families.base import load_family

        return load_family(ws.model_files(), ws.settings.latents)

    clips = [{key: Sample.model_validate(row) for key, row in clip.items()} for clip in rows]
    check_unchanged(
        ws.dataset, (f for clip in clips for s in clip.values() for f in s.files().values()), ws.memo
    )
    return encode_clips(ws.dataset, clips, family, ws.latent_shelf, worker_count(ws.settings.train.processes))
