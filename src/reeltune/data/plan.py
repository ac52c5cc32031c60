"""Cutting clips into samples, from their metadata alone."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from reeltune.config.data import BucketSettings
from reeltune.config.model import Task
from reeltune.config.section import Shape
from reeltune.data.buckets import (
    SAME_ASPECT,
    choose_bucket,
    closest,
    distance,
    frame_view,
    time_step,
    usable_buckets,
)
from reeltune.data.limits import Unreadable
from reeltune.data.ready import ready_bucket
from reeltune.data.records import Clip, Condition, Media, Ready, Sample, SetAside, View
from reeltune.data.split import held_out
from reeltune.digests import derive_seed
from reeltune.errors import UserError
from reeltune.families.spec import Geometry

CONDITIONS: dict[Task, tuple[Condition, ...]] = {
    "t2v": (),
    "i2v": ("image",),
    "pose": ("control", "image"),
    "trajectory": ("control", "image", "tracks"),
}
CONDITION_NAMES = {"control": "control video", "image": "reference image", "tracks": "tracks"}


@dataclass(slots=True)
class Fate:
    """What becomes of a clip: samples, or a reason."""

    path: str
    captions: list[str]
    listed: bool
    samples: list[Sample] = field(default_factory=list)
    reason: str | None = None


@dataclass(frozen=True)
class Plan:
    fates: list[Fate]

    @property
    def samples(self) -> list[Sample]:
        return [sample for fate in self.fates for sample in fate.samples]

    @property
    def set_aside(self) -> list[SetAside]:
        return [SetAside(path=f.path, reason=f.reason, listed=f.listed) for f in self.fates if f.reason]


def check_buckets(settings: BucketSettings, geometry: Geometry) -> None:
    usable_buckets(settings, geometry)


def plan(clips: Iterable[Clip], settings: BucketSettings, geometry: Geometry, task: Task) -> Plan:
    cutter = _Cutter(settings, geometry, task, usable_buckets(settings, geometry))
    fates = []
    for clip in clips:
        fates.append(fate := Fate(clip.path, clip.captions, clip.listed, reason=clip.reason))
        try:
            if clip.ready:
                fate.samples = [cutter.take(clip, clip.ready)]
            elif clip.media:
                fate.samples = cutter.cut(clip, clip.media)
        except Unreadable as error:
            fate.reason = str(error)
    validation = held_out({fate.path: fate.samples[0].source for fate in fates if fate.samples}, settings)
    for fate in fates:
        if fate.samples and fate.samples[0].source in validation:
            fate.samples = [
                sample.model_copy(update={"split": "val", "repeats": 1}) for sample in fate.samples
            ]
    return Plan(fates)


def check_enough(samples: Sequence[Sample], set_aside: Sequence[SetAside], settings: BucketSettings) -> None:
    """Stop a run that has nothing to train on, or has lost more of its clips than the user allows."""
    lost = [clip for clip in set_aside if clip.listed]
    total = len(lost) + len({sample.clip for sample in samples})
    causes = "".join(f"\n  {clip.path}: {clip.reason}" for clip in (lost or set_aside)[:3])
    causes += "\n`reeltune inspect` on the dataset gives every reason." if causes else ""
    if not samples:
        raise UserError(f"No clip can be used.{causes or ' The dataset holds no videos or pictures.'}")
    if len(lost) > settings.max_set_aside * total:
        raise UserError(
            f"{len(lost)} of {total} clips are set aside, more than data.max_set_aside "
            f"({settings.max_set_aside:g}) allows. Mend them, or raise the setting.{causes}"
        )
    if all(sample.split == "val" for sample in samples):
        raise UserError(
            "Every usable clip is kept for validation. Change data.val_folder or data.val_fraction."
        )


@dataclass(frozen=True)
class _Cutter:
    settings: BucketSettings
    geometry: Geometry
    task: Task
    buckets: list[Shape]

    def take(self, clip: Clip, ready: Ready) -> Sample:
        if "image" not in CONDITIONS[self.task]:
            ready = ready.model_copy(update={"image_moments": None})
        bucket, source = ready_bucket(ready, self.geometry), ready.moments.sha256
        return Sample(
            clip=clip.path,
            source=source,
            bucket=bucket,
            captions=clip.captions,
            repeats=clip.repeats,
            ready=ready,
        )

    def cut(self, clip: Clip, media: Media) -> list[Sample]:
        used = CONDITIONS[self.task]
        for role in used:
            if role in clip.faults:
                raise Unreadable(f"its {CONDITION_NAMES[role]} cannot be used: {clip.faults[role]}")
        if self.task == "pose" and not clip.control:
            raise Unreadable(
                "it has no control video, which model.task: pose needs; put one of its name in control/"
            )
        media = self._timed(media)
        control = self._timed(clip.control, media) if clip.control and "control" in used else None
        step = time_step(media, self.settings)
        bucket, length = self._fit(media, control, step)
        samples = []
        for number in range(length // bucket[0] if self.settings.windows == "all" else 1):
            video = self._view(media, bucket, number * bucket[0] * step, step, number)
            samples.append(
                Sample(
                    clip=clip.path,
                    source=media.sha256,
                    bucket=bucket,
                    captions=clip.captions,
                    repeats=clip.repeats,
                    video=video,
                    control=control and video.model_copy(update={"media": control}),
                    image=self._reference(clip.image, video) if clip.image and "image" in used else None,
                    tracks=clip.tracks if "tracks" in used else None,
                )
            )
        return samples

    def _timed(self, media: Media, target: Media | None = None) -> Media:
        """A folder of frames has no rate of its own: it takes its target's, or the dataset's."""
        if media.kind == "folder":
            rate = target.rate if target else self.settings.fps
            return media.model_copy(update={"rate": rate, "duration": media.frames / rate})
        return media.model_copy(update={"plain": False}) if self.settings.reader == "pyav" else media

    def _fit(self, media: Media, control: Media | None, step: float) -> tuple[Shape, int]:
        shortest = min(media, control or media, key=lambda part: part.length(step))
        length = shortest.length(step)
        if bucket := choose_bucket(media, length, self.buckets):
            return bucket, length
        needed = min(frames for frames, _, _ in self.buckets if frames > 1)
        fitting = self.geometry.nearest_legal((length, *closest(media, self.buckets)[1:]))[0]
        remedy = (
            f"the bucket {list(fitting)} (frames × height × width) would fit"
            if fitting[0] > 1
            else "no bucket of this model would fit"
        )
        raise Unreadable(
            f"{'it' if shortest is media else 'its control video'} is too short: {shortest.frames} frames at "
            f"{shortest.rate:.4g} fps are {length} at {1 / step:.4g} fps, "
            f"and the shortest bucket has {needed}; {remedy}"
        )

    def _view(self, media: Media, bucket: Shape, start: float, step: float, window: int) -> View:
        mode = self.settings.resize
        seed = (
            derive_seed("crop", self.settings.crop_seed, media.sha256, window)
            if mode == "random_crop"
            else None
        )
        return frame_view(media, bucket, start, step, stretch=mode == "stretch", seed=seed)

    def _reference(self, image: Media, video: View) -> View:
        """A picture of the video's shape is cropped as the video is; any other in its centre."""
        shape = (1, *video.shape[1:])
        if distance(image.aspect, video.media.aspect) < SAME_ASPECT:
            return video.model_copy(update={"media": image, "shape": shape, "start": 0.0, "step": 1e-3})
        return frame_view(image, shape, 0, 1e-3, stretch=self.settings.resize == "stretch")
