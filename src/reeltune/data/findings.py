"""What a plan means for the user: counts, and notes on whatever may surprise them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from reeltune.config.data import BucketSettings
from reeltune.config.section import Shape
from reeltune.console import log
from reeltune.data.buckets import SAME_ASPECT, distance
from reeltune.data.plan import Fate, Plan
from reeltune.data.records import Sample, SetAside, Split, View

LOGGED_REASONS = 20
HEAVY_CROP, MUCH_ENLARGED = 0.3, 1.5
TRAITS = {
    "hdr": "HDR, tone-mapped to SDR",
    "variable": "variable frame rate, resampled by timestamp",
    "interlaced": "interlaced, so motion may show combing; deinterlace it first",
    "untagged": "no colour matrix is stated, so BT.709 is assumed, as players do",
}


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def log_set_aside(clips: Sequence[SetAside]) -> None:
    for clip in sorted(clips, key=lambda clip: not clip.listed)[:LOGGED_REASONS]:
        log.warning("%s is set aside: %s.", clip.path, clip.reason)
    if len(clips) > LOGGED_REASONS:
        log.warning("%d more are set aside. `reeltune inspect` lists them all.", len(clips) - LOGGED_REASONS)


def crop_loss(sample: Sample) -> float:
    """The share of the picture that the crop leaves out."""
    view = sample.video
    return 1 - view.shape[1] * view.shape[2] / (view.scaled[0] * view.scaled[1]) if view else 0


def _timing_notes(view: View, fps: float) -> Iterator[str]:
    stride, change = view.step * view.media.rate, f"{view.media.rate:.4g} to {fps:.4g} fps"
    if distance(speed := view.step * fps, 1) > 0.005:
        yield f"an even stride from {change} plays at {speed:.2f}× speed"
    elif stride < 0.99:
        yield f"{change} repeats frames"
    elif abs(stride - round(stride)) > 0.01 * stride and "variable" not in view.media.traits:
        yield f"{change} drops frames unevenly; data.resample=stride takes every nth frame"


def _notes(sample: Sample, settings: BucketSettings) -> Iterator[str]:
    if not (view := sample.video):
        yield "ready tensors, taken as they are"
        return
    yield from (TRAITS[trait] for trait in view.media.traits)
    if sample.bucket[0] > 1:
        yield from _timing_notes(view, settings.fps)
    if crop_loss(sample) > HEAVY_CROP:
        yield f"the crop loses over {HEAVY_CROP:.0%} of the picture; add a bucket of its shape"
    if view.scaled[0] > MUCH_ENLARGED * view.media.height:
        yield f"enlarged more than {MUCH_ENLARGED}×; add a smaller bucket"
    if control := sample.control:
        if distance(control.media.aspect, view.media.aspect) > SAME_ASPECT:
            yield "its control video has another shape, and is stretched to match"
        if view.media.frames > 1 and distance(control.media.duration, view.media.duration) > 0.05:
            yield "its control video has another duration; they are aligned at their first frames"


class Findings:
    def __init__(self, plan: Plan, settings: BucketSettings) -> None:
        self.settings = settings
        self.fates = plan.fates
        self.usable = [fate for fate in plan.fates if fate.samples]
        self.set_aside = [fate for fate in plan.fates if not fate.samples]

    def notes(self, fate: Fate) -> list[str]:
        if not fate.samples:
            return []
        copies = ["the same file is in the dataset more than once"] * (
            fate.samples[0].source in self.duplicates
        )
        return [*_notes(fate.samples[0], self.settings), *copies]

    @cached_property
    def note_counts(self) -> list[tuple[str, int]]:
        return Counter(note for fate in self.usable for note in self.notes(fate)).most_common()

    @cached_property
    def duplicates(self) -> dict[str, list[str]]:
        """The paths of each content that is there more than once."""
        paths = defaultdict(list)
        for fate in self.usable:
            paths[fate.samples[0].source].append(fate.path)
        return {sha: group for sha, group in paths.items() if len(set(group)) > 1}

    @cached_property
    def buckets(self) -> list[tuple[Shape, int, int, float]]:
        """Each bucket with its training samples, its validation samples and their mean crop loss."""
        groups: dict[Shape, list[Sample]] = defaultdict(list)
        for fate in self.usable:
            groups[fate.samples[0].bucket] += fate.samples
        return [
            (bucket, _count(rows, "train"), _count(rows, "val"), sum(map(crop_loss, rows)) / len(rows))
            for bucket, rows in sorted(groups.items())
        ]

    def summary(self) -> str:
        training, validation = sum(row[1] for row in self.buckets), sum(row[2] for row in self.buckets)
        return (
            f"{training:,} training and {counted(validation, 'validation sample')} "
            f"from {counted(len(self.usable), 'clip')}; {len(self.set_aside):,} set aside"
        )

    def warnings(self) -> list[str]:
        warnings = [f"{counted(count, 'clip')}: {note}." for note, count in self.note_counts]
        if self.usable and not any(validation for _, _, validation, _ in self.buckets):
            warnings.append(
                "No clip fell to validation, so there is no val_loss. "
                "Raise data.val_fraction, or put clips in a folder named val."
            )
        return warnings


def _count(samples: Sequence[Sample], split: Split) -> int:
    return sum(sample.split == split for sample in samples)
