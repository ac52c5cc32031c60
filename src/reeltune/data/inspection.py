"""What a run would do with a dataset, found without a workspace, weights or torch."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image

from reeltune.config.resolve import resolve
from reeltune.console import progress
from reeltune.data.findings import Findings, crop_loss
from reeltune.data.frames import read_samples
from reeltune.data.ingest import ingest
from reeltune.data.limits import Unreadable
from reeltune.data.plan import Fate, Plan, check_buckets, check_enough, plan
from reeltune.data.records import Sample
from reeltune.data.report import write_report
from reeltune.data.workers import isolated
from reeltune.digests import Memo, digest
from reeltune.errors import UserError
from reeltune.files import replacing
from reeltune.models.catalog import describe


def inspect_dataset(
    data: Path, overrides: Mapping[str, Any], frames: Path | None = None, html: Path | None = None
) -> dict[str, Any]:
    """The document that `reeltune inspect --json` prints. Writes the samples and the report if asked to."""
    findings = examine(data, overrides, frames, html)
    return overview(findings) | {"clips": [clip_document(findings, fate, frames) for fate in findings.fates]}


def examine(data: Path, overrides: Mapping[str, Any], frames: Path | None, html: Path | None) -> Findings:
    _check_places(root := data.expanduser().absolute(), frames, html)
    settings = resolve({}, overrides, Path.cwd(), "-S")
    model, task = describe(settings.model, Path.cwd()), settings.model.task
    if task not in model.spec.tasks:
        raise UserError(
            f"model.task: {settings.model.name} has no {task}. Use {' or '.join(model.spec.tasks)}."
        )
    check_buckets(settings.data, model.geometry)
    with Memo() as memo:
        planned = plan(ingest(root, settings.data, memo), settings.data, model.geometry, task)
        if frames:
            _write_frames(root, planned, frames)
        findings = Findings(planned, settings.data)
        if html:
            write_report(html, findings, root, memo)
    return findings


def _check_places(root: Path, frames: Path | None, html: Path | None) -> None:
    if not root.is_dir():
        problem = "is a file" if root.exists() else "does not exist"
        raise UserError(f"{root} {problem}. Give the folder that holds the clips.")
    if html and html.is_dir():
        raise UserError(f"--html: {html} is a folder. Give a file name, such as {html / 'report.html'}.")
    if frames and frames.resolve().is_relative_to(root.resolve()):
        raise UserError(
            f"--frames: {frames} is inside the dataset, where pictures count as clips. Put it outside."
        )
    for option, folder in (("--frames", frames), ("--html", html and html.parent)):
        try:
            if folder:
                folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(
                f"{option}: the folder {folder} cannot be made: {error.strerror}. Choose another."
            ) from None


def overview(findings: Findings) -> dict[str, Any]:
    """`stops` is the error that a run would stop with, if any."""
    planned, stops = Plan(findings.fates), None
    try:
        check_enough(planned.samples, planned.set_aside, findings.settings)
    except UserError as error:
        stops = str(error).splitlines()[0]
    return {"summary": findings.summary(), "warnings": findings.warnings(), "stops": stops}


def clip_document(findings: Findings, fate: Fate, frames: Path | None) -> dict[str, Any]:
    return {
        "path": fate.path,
        "caption": fate.captions[0] if fate.captions else "",
        "captions": fate.captions,
        "status": "ok" if fate.samples else "skipped",
        "reason": fate.reason,
        "split": fate.samples[0].split if fate.samples else None,
        "notes": findings.notes(fate),
        "samples": [_sample_document(sample, frames) for sample in fate.samples],
    }


def _sample_document(sample: Sample, frames: Path | None) -> dict[str, Any]:
    parts = {"frames": sample.video, "control": sample.control, "image": sample.image}
    pictures = {
        name: str(_strip_path(frames, sample, name)) for name, view in parts.items() if view and frames
    }
    facts = {
        "start": round(sample.start, 6),
        "repeats": sample.repeats,
        "crop_loss": round(crop_loss(sample), 3),
    }
    return {"bucket": list(sample.bucket), **facts, "frames": None, **pictures}


def _strip_path(folder: Path, sample: Sample, part: str) -> Path:
    name = re.sub(r"[^\w-]+", "_", PurePosixPath(sample.clip).stem)[:40]
    ending = "" if part == "frames" else f"-{part}"
    return (
        folder.absolute()
        / f"{name}-{sample.start:.2f}s-{digest(sample.clip, sample.identity())[:10]}{ending}.png"
    )


def _write_frames(root: Path, planned: Plan, folder: Path) -> None:
    """A clip that fails to decode is set aside here, as the latents stage would do."""
    fates = [fate for fate in planned.fates if fate.samples and fate.samples[0].video]
    with progress("Writing frames", sum(len(fate.samples) for fate in fates)) as advance:
        for fate, error in isolated(partial(_write_strips, root, folder.absolute()), fates):
            advance()
            if isinstance(error, Unreadable):
                fate.samples, fate.reason = [], str(error)


def _write_strips(root: Path, folder: Path, fate: Fate) -> Iterator[None]:
    for sample, pixels in zip(fate.samples, read_samples(root, fate.samples), strict=True):
        for part, frames in {
            "frames": pixels.video,
            "control": pixels.control,
            "image": pixels.image,
        }.items():
            if frames is not None:
                with replacing(_strip_path(folder, sample, part)) as file:
                    Image.fromarray(np.concatenate(frames, axis=1)).save(file, compress_level=1)
        yield
