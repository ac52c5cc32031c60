"""What each generated video is made from: a prompt, a size and the task's conditions."""

import itertools
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from reeltune.config.section import Shape
from reeltune.data.frames import read_sample
from reeltune.data.inputs import read_control, read_image
from reeltune.data.pixels import Frames, Pixels, Tracks
from reeltune.data.ready import text_names
from reeltune.data.records import Sample
from reeltune.errors import UserError, did_you_mean
from reeltune.sampling.choices import prompts
from reeltune.store.entries import entry_path, read_entry
from reeltune.store.keys import latent_keys
from reeltune.tables import read_table
from reeltune.workspace.layout import Workspace

if TYPE_CHECKING:
    from reeltune.families.base import Family


@dataclass(frozen=True)
class Shot:
    prompt: str
    shape: Shape
    image: Frames | None = None
    control: Frames | None = None
    tracks: Tracks | None = None
    clip: str | None = None  # that the conditions come from

    def file_name(self, number: int) -> str:
        return "-".join([f"{number:02}", *re.findall("[a-z0-9]+", self.prompt.lower())])[:60] + ".mp4"

    def beside(self, result: Frames) -> Frames:
        """The image, the control video and the result, from left to right."""
        panels = [panel for panel in (self.image, self.control, result) if panel is not None]
        return np.concatenate([np.broadcast_to(panel, result.shape) for panel in panels], axis=2)


def samples_by_key(ws: Workspace) -> dict[str, Sample]:
    """Those that have a cache entry, in an order that does not depend on their names."""
    key_of, cached = latent_keys(ws.model, ws.settings.latents), {row.key for row in ws.examples()}
    samples = {key_of(sample): sample for sample in read_table(ws.samples, Sample)}
    return {key: samples[key] for key in sorted(samples.keys() & cached)}


def planned_shots(ws: Workspace, family: "Family", usual_shape: Shape) -> list[Shot]:
    """A shot for each of `decode.prompts`. A conditioned task takes its conditions from the dataset."""
    settings = ws.settings.decode
    texts = prompts(settings, ws.examples())
    if not ws.model.spec.inputs(ws.model.task):
        return [Shot(text, settings.size or usual_shape) for text in texts]
    samples = samples_by_key(ws)
    keys = _named(settings.clips, samples) if settings.clips else _matching(texts, samples)
    return [
        _conditioned(ws, family, text, key, samples[key]) for text, key in zip(texts, itertools.cycle(keys))
    ]


def _named(clips: list[str], samples: dict[str, Sample]) -> list[str]:
    latest_first = sorted(samples, key=lambda key: -samples[key].start)
    keys = {samples[key].clip: key for key in latest_first}
    if unknown := [clip for clip in clips if clip not in keys]:
        hint = did_you_mean(unknown[0], keys) or " `reeltune inspect` lists the clips."
        raise UserError(f"decode.clips: {unknown[0]} is not among the dataset's usable clips.{hint}")
    return [keys[clip] for clip in clips]


def _matching(texts: list[str], samples: dict[str, Sample]) -> list[str]:
    """For each text a sample with that caption, or else the next one. Videos and validation come first."""
    ranked = sorted(samples, key=lambda key: (samples[key].bucket[0] == 1, samples[key].split != "val"))
    videos = [key for key in ranked if samples[key].bucket[0] > 1] or ranked
    others = itertools.cycle([key for key in videos if samples[key].split == "val"] or videos)
    return [
        next((key for key in videos if text in text_names(samples[key])), None) or next(others)
        for text in texts
    ]


def _conditioned(ws: Workspace, family: "Family", text: str, key: str, sample: Sample) -> Shot:
    shape, inputs = ws.settings.decode.size or sample.bucket, ws.model.spec.inputs(ws.model.task)
    if sample.video is None:  # ready tensors have no pixels but those that they decode to
        decoded = family.decode_video(read_entry(entry_path(ws.latents, key)))
        shape, pixels = sample.bucket, Pixels(decoded["video"], image=decoded.get("image"))
    elif shape == sample.bucket:
        pixels = read_sample(ws.dataset, sample)
    else:
        pixels = Pixels(read_image(ws.dataset / (sample.image or sample.video).path, *shape[1:]))
        if "control" in inputs:
            path = ws.dataset / (sample.control or sample.video).path
            control, tracks = read_control(path, shape, ws.settings.data.fps)
            pixels = Pixels(pixels.video, control, tracks=tracks)
    given = {
        "image": pixels.video[:1] if pixels.image is None else pixels.image,
        "control": pixels.video if pixels.control is None else pixels.control,
    }
    used = {name: frames if name in inputs else None for name, frames in given.items()}
    return Shot(text, shape, used["image"], used["control"], pixels.tracks, sample.clip)
