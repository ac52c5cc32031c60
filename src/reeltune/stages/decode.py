"""Videos to look at: generated ones, and cached latents decoded beside their source."""

import re
import statistics
from pathlib import Path
from typing import Any

import numpy as np

from reeltune.console import track
from reeltune.data.frames import read_sample
from reeltune.data.mp4 import write_mp4
from reeltune.data.pixels import psnr
from reeltune.data.records import Sample
from reeltune.families.base import Family
from reeltune.files import replacing, write_json
from reeltune.sampling.choices import prompts
from reeltune.sampling.sampler import Sampler
from reeltune.store.entries import entry_path, read_entry
from reeltune.store.keys import latent_keys
from reeltune.tables import read_table
from reeltune.workspace.layout import Workspace
from reeltune.workspace.reports import StageReport


def run(ws: Workspace) -> StageReport:
    sampler = Sampler(ws, ws.trained_model)
    with replacing(ws.videos) as folder:
        generated = _generate(ws, sampler, folder)
        reconstructed = _reconstruct(ws, sampler.family, folder)
        write_json(folder / "index.json", {"generated": generated, "reconstructed": reconstructed})
    summary = f"{len(generated)} videos in outputs/videos"
    if ratios := [row["psnr"] for row in reconstructed if row["part"] == "video"]:
        summary += f"; cached latents decode at {statistics.fmean(ratios):.1f} dB PSNR"
    return StageReport(summary=summary)


def _generate(ws: Workspace, sampler: Sampler, folder: Path) -> list[dict[str, Any]]:
    texts = prompts(ws.settings.decode, ws.examples())
    videos = track(sampler.generate(texts, ws.settings.decode), "Generating", len(texts))
    rows = []
    for number, (prompt, frames) in enumerate(zip(texts, videos, strict=True)):
        name = "-".join([f"{number:02}", *re.findall("[a-z0-9]+", prompt.lower())])[:60] + ".mp4"
        write_mp4(folder / name, frames, sampler.record.fps)
        rows.append({"file": name, "prompt": prompt})
    return rows


def _reconstruct(ws: Workspace, family: Family, folder: Path) -> list[dict[str, Any]]:
    """Each video shows the source on the left and what the cache holds on the right."""
    key_of = latent_keys(ws.model, ws.settings.latents)
    samples = {key_of(sample): sample for sample in read_table(ws.samples, Sample)}
    keys = sorted({example.key for example in ws.examples()})[: ws.settings.decode.reconstructions]
    rows = []
    for number, key in enumerate(keys):
        pixels = read_sample(ws.dataset, samples[key])
        for part, decoded in family.decode_video(read_entry(entry_path(ws.latents, key))).items():
            source = getattr(pixels, part)
            name = f"reconstructed/{number:02}-{part}.mp4"
            write_mp4(folder / name, np.concatenate([source, decoded], axis=2), ws.settings.data.fps)
            rows.append(
                {"file": name, "clip": samples[key].video.path, "part": part, "psnr": psnr(source, decoded)}
            )
    return rows
