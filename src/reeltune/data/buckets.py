"""Which bucket a clip goes to, and which of its times and pixels fill it."""

import math
import random
from collections.abc import Sequence

from reeltune.config.data import BucketSettings
from reeltune.config.section import Shape
from reeltune.data.records import Media, View
from reeltune.errors import UserError
from reeltune.families.spec import Geometry

ASPECTS = (1, 4 / 3, 3 / 2, 16 / 9, 21 / 9)  # of automatic buckets, lying and standing
SAME_ASPECT = 0.03  # in log units: 448×256 and 832×480 are one shape, and area decides between them


def usable_buckets(settings: BucketSettings, geometry: Geometry) -> list[Shape]:
    """The listed buckets or the automatic ones. Refuses what the model cannot take."""
    if not settings.buckets:
        raise UserError("data.buckets is empty. Give at least one [frames, height, width].")
    buckets = settings.buckets
    if settings.pixel_budget:
        sizes = automatic_sizes(settings.pixel_budget, geometry)
        buckets = [(frames, *size) for frames, _, _ in buckets for size in sizes]
    for bucket in buckets:
        geometry.check(bucket, "data.buckets")
    return sorted(set(buckets))


def automatic_sizes(budget: int, geometry: Geometry) -> list[tuple[int, int]]:
    """A fixed ladder of shapes, so that adding a clip moves no other to a new size."""
    if geometry.fixed_size:
        return [geometry.fixed_size]
    unit = geometry.size_multiple
    cells = budget // unit**2
    if not cells:
        raise UserError(
            f"data.pixel_budget: {budget} is below this model's least, {unit**2} ({unit}×{unit})."
        )
    sizes = set()
    for aspect in ASPECTS:
        options = [
            (rows, columns)
            for rows in range(1, math.isqrt(cells) + 1)
            for columns in (math.floor(rows * aspect), math.ceil(rows * aspect), cells // rows)
            if rows * columns <= cells
        ]
        _, rows, columns = min(
            (3 * distance(c / r, aspect) + distance(r * c, cells), r, c) for r, c in options
        )
        sizes |= {(rows * unit, columns * unit), (columns * unit, rows * unit)}
    return sorted(sizes)


def distance(first: float, second: float) -> float:
    return abs(math.log(first / second))


def closest(media: Media, buckets: Sequence[Shape]) -> Shape:
    """Aspect first, then area, then the greatest length."""
    errors = {bucket: distance(bucket[2] / bucket[1], media.aspect) for bucket in buckets}
    limit, area = min(errors.values()) + SAME_ASPECT, media.height**2 * media.aspect
    shaped = (bucket for bucket in buckets if errors[bucket] <= limit)
    return min(shaped, key=lambda b: (distance(b[1] * b[2], area), errors[b], -b[0], b))


def choose_bucket(media: Media, length: int, buckets: Sequence[Shape]) -> Shape | None:
    """None if `length` frames fill no bucket. A video becomes a still only if every bucket is one."""
    if media.frames == 1:
        return (1, *closest(media, buckets)[1:])
    moving = [bucket for bucket in buckets if bucket[0] > 1] or buckets
    fitting = [bucket for bucket in moving if bucket[0] <= length]
    return closest(media, fitting) if fitting else None


def time_step(media: Media, settings: BucketSettings) -> float:
    """Seconds of the clip between two frames of a sample."""
    if settings.resample == "time":
        return 1 / settings.fps
    ratio = media.rate / settings.fps
    stride = min(max(math.floor(ratio), 1), math.ceil(ratio), key=lambda whole: distance(whole, ratio))
    return stride / media.rate


def frame_view(
    media: Media, shape: Shape, start: float, step: float, *, stretch: bool = False, seed: int | None = None
) -> View:
    """The view that covers `shape`: cropped in the centre, or at random if there is a seed."""
    _, height, width = shape
    scaled = (height, width) if stretch else _covering(media, height, width)
    spare = (scaled[0] - height, scaled[1] - width)
    if seed is None:
        corner = (round(spare[0] / 2), round(spare[1] / 2))  # as torchvision's CenterCrop rounds
    else:
        draws = random.Random(seed)
        corner = (draws.randint(0, spare[0]), draws.randint(0, spare[1]))
    if media.frames == 1:
        start, step = 0, 1
    return View(media=media, start=start, step=step, shape=shape, scaled=scaled, corner=corner)


def _covering(media: Media, height: int, width: int) -> tuple[int, int]:
    across = height * media.aspect
    if across < width + 0.5:
        return max(height, round(width / media.aspect)), width
    if media.kind != "video" or (height, round(across)) == (media.height, media.width):
        return height, round(across)
    return height, int(across) | 1  # the nearest odd width, which decord scales in true colour
