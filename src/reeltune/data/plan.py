"""Cutting clips into samples, from their metadata alone."""

import bisect
import math
from collections.abc import Iterable
from dataclasses import dataclass

from reeltune.config.data import BucketSettings
from reeltune.config.section import Shape
from reeltune.data.records import Clip, Media, Sample, SetAside, View
from reeltune.digests import derive_seed
from reeltune.errors import UserError
from reeltune.families.spec import Geometry


@dataclass(frozen=True)
class Plan:
    samples: list[Sample]
    set_aside: list[SetAside]


def check_buckets(settings: BucketSettings, geometry: Geometry) -> None:
    if not settings.buckets:
        raise UserError("data.buckets is empty. Give at least one [frames, height, width].")
    for bucket in settings.buckets:
        geometry.check(bucket, "data.buckets")


def plan(clips: Iterable[Clip], settings: BucketSettings, geometry: Geometry, task: str) -> Plan:
    check_buckets(settings, geometry)
    result = Plan([], [])
    for clip in clips:
        if clip.media is None:
            result.set_aside.append(SetAside(path=clip.path, reason=str(clip.reason)))
        elif task == "pose" and not clip.control:
            result.set_aside.append(SetAside(path=clip.path, reason="it has no control video"))
        elif (bucket := _choose_bucket(clip.media, settings)) is None:
            reason = f"at {clip.media.duration:.2f} s it is too short for every bucket"
            result.set_aside.append(SetAside(path=clip.path, reason=reason))
        else:
            draw = derive_seed("split", settings.split_seed, clip.media.sha256) / 16**15
            result.samples.append(
                Sample(
                    video=_view(clip.media, bucket, settings.fps),
                    control=_view(clip.control, bucket, settings.fps)
                    if clip.control and task in ("pose", "trajectory")
                    else None,
                    image=_view(clip.image, (1, *bucket[1:]), 1) if clip.image and task != "t2v" else None,
                    bucket=bucket,
                    start=0,
                    captions=clip.captions,
                    split="val" if draw < settings.val_fraction else "train",
                )
            )
    return result


def _choose_bucket(media: Media, settings: BucketSettings) -> Shape | None:
    def mismatch(bucket: Shape) -> tuple[float, float, int]:
        frames, height, width = bucket
        aspect = abs(math.log(width / height * media.height / media.width))
        return round(aspect, 6), abs(math.log(width * height / (media.width * media.height))), -frames

    fitting = [b for b in settings.buckets if (b[0] - 1) / settings.fps < media.duration - 1e-4]
    return min(fitting, key=mismatch, default=None)


def _view(media: Media, bucket: Shape, fps: float) -> View:
    length, height, width = bucket
    frames = [bisect.bisect_right(media.times, index / fps + 1e-3) - 1 for index in range(length)]
    wider_by = media.width / media.height * height / width
    across, down = min(1, 1 / wider_by), min(1, wider_by)
    crop = ((1 - across) / 2, (1 - down) / 2, across, down)
    return View(path=media.path, sha256=media.sha256, frames=frames, crop=crop)
