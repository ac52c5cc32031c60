"""Videos to look at: generated ones, and cached latents decoded beside their source."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from reeltune.console import track
from reeltune.data.frames import read_sample
from reeltune.data.mp4 import write_mp4
from reeltune.data.pixels import Frames, psnr
from reeltune.data.records import Sample
from reeltune.families.base import Family
from reeltune.files import replacing, write_json
from reeltune.sampling.sampler import Sampler
from reeltune.sampling.shots import planned_shots, samples_by_key
from reeltune.store.entries import entry_path, read_entry
from reeltune.workspace.layout import Workspace
from reeltune.workspace.reports import StageReport

Row = dict[str, Any]  # of index.json


def run(ws: Workspace) -> StageReport:
    sampler = Sampler(ws, ws.trained_model)
    with replacing(ws.videos) as folder:
        generated = list(_generate(ws, sampler, folder))
        reconstructed = list(_reconstruct(ws, sampler.family, folder))
        write_json(folder / "index.json", {"generated": generated, "reconstructed": reconstructed})
    summary = f"{len(generated)} videos in outputs/videos"
    if ratios := [row["psnr"] for row in reconstructed if row["part"] == "video" and row["psnr"] is not None]:
        summary += f"; cached latents decode at {statistics.fmean(ratios):.1f} dB PSNR"
    return StageReport(summary=summary)


def _generate(ws: Workspace, sampler: Sampler, folder: Path) -> Iterator[Row]:
    shots, fps = planned_shots(ws, sampler.family, sampler.record.bucket), sampler.record.fps
    videos = track(sampler.generate(shots, ws.settings.decode), "Generating", len(shots))
    for number, (shot, frames) in enumerate(zip(shots, videos, strict=True)):
        row = {"file": shot.file_name(number), "prompt": shot.prompt}
        write_mp4(folder / row["file"], frames, fps)
        if shot.clip:
            row |= {"clip": shot.clip, "with_conditions": f"conditions/{row['file']}"}
            write_mp4(folder / row["with_conditions"], shot.beside(frames), fps)
        yield row


def _reconstruct(ws: Workspace, family: Family, folder: Path) -> Iterator[Row]:
    """Each video shows the source, if there is one, on the left and what the cache holds on the right."""
    chosen = list(samples_by_key(ws).items())[: ws.settings.decode.reconstructions]
    for number, (key, sample) in enumerate(chosen):
        sources = _sources(ws, sample)
        for part, decoded in family.decode_video(read_entry(entry_path(ws.latents, key))).items():
            source, name = sources.get(part), f"reconstructed/{number:02}-{part}.mp4"
            panels = decoded if source is None else np.concatenate([source, decoded], axis=2)
            write_mp4(folder / name, panels, ws.settings.data.fps)
            ratio = None if source is None else psnr(source, decoded)
            yield {"file": name, "clip": sample.clip, "part": part, "psnr": ratio}


def _sources(ws: Workspace, sample: Sample) -> dict[str, Frames | None]:
    if sample.ready:
        return {}
    pixels = read_sample(ws.dataset, sample)
    image = pixels.video[:1] if pixels.image is None else pixels.image
    return {"video": pixels.video, "control": pixels.control, "image": image}
