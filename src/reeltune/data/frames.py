"""Decoding samples: one pass over a file however many windows it has, scaled in the decoder, always uint8."""

import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TypeVar

import numpy as np

from reeltune.data.layouts.folder import frames_in
from reeltune.data.limits import Unreadable
from reeltune.data.pictures import scale_picture, timed_pictures
from reeltune.data.pixels import Frames, Pixels
from reeltune.data.records import Sample, View
from reeltune.data.tracks import read_tracks
from reeltune.data.video import Scaler, open_video, timed_frames

T = TypeVar("T")


def read_sample(root: Path, sample: Sample) -> Pixels:
    return next(read_samples(root, [sample]))


def read_samples(root: Path, samples: Sequence[Sample]) -> Iterator[Pixels]:
    """Windows of one clip, in order of time."""
    images = _part(root, "reference image", [sample.image for sample in samples if sample.image])
    controls = _part(root, "control video", [sample.control for sample in samples if sample.control])
    views = [sample.video for sample in samples if sample.video]
    tracks = read_tracks(root, file.path, views) if (file := samples[0].tracks) else iter(())
    for video in read_views(root, views):
        yield Pixels(video, next(controls, None), next(images, None), next(tracks, None))


def _part(root: Path, role: str, views: Sequence[View]) -> Iterator[Frames]:
    try:
        yield from read_views(root, views) if views else ()
    except Unreadable as error:
        raise Unreadable(f"its {role} cannot be used: {views[0].path}: {error}") from None


def read_views(root: Path, views: Sequence[View]) -> Iterator[Frames]:
    """The views share a file and a scale, and follow one another in time."""
    if len(views) == 1 and suits_decord(views[0]) and (whole := read_with_decord(root, views[0])) is not None:
        yield whole
        return
    pictures = _pictures(root, views[0], itertools.chain.from_iterable(view.cutoffs() for view in views))
    for view in views:
        frames = np.empty((*view.shape, 3), np.uint8)
        for frame in frames:
            frame[:] = _crop(next(pictures), view)
        yield frames


def _crop(pictures: Frames, view: View) -> Frames:
    (top, left), (_, height, width) = view.corner, view.shape
    return pictures[..., top : top + height, left : left + width, :]


def _pictures(root: Path, view: View, cutoffs: Iterable[float]) -> Iterator[Frames]:
    media, path = view.media, root / view.path
    if media.kind == "video":
        with open_video(path) as (container, stream):
            frames = timed_frames(container, stream, media.rate)
            if (first := next(frames, None)) is None:
                raise Unreadable("it has no frame that can be decoded; encode it again")
            yield from select(itertools.chain([first], frames), cutoffs, Scaler(first[2], *view.scaled))
    elif media.kind == "picture":
        yield from select(timed_pictures(path), cutoffs, lambda image: scale_picture(image, *view.scaled))
    else:
        files = ((i / media.rate, 1 / media.rate, path / name) for i, name in enumerate(frames_in(path)))
        yield from select(files, cutoffs, lambda file: _folder_frame(file, view))


def _folder_frame(file: Path, view: View) -> Frames:
    try:
        _, _, image = next(timed_pictures(file))
        if image.size != (view.media.width, view.media.height):
            raise Unreadable("it has another size than the first")
    except Unreadable as error:
        raise Unreadable(f"its frame {file.name} cannot be used: {error}") from None
    return scale_picture(image, *view.scaled)


def select(
    frames: Iterator[tuple[float, float, T]], cutoffs: Iterable[float], convert: Callable[[T], Frames]
) -> Iterator[Frames]:
    """For each cutoff, the last (start, duration, frame) to start before it. No other is converted."""
    current, upcoming, picture = next(frames), next(frames, None), None
    for number, cutoff in enumerate(cutoffs):
        while upcoming and upcoming[0] <= cutoff:
            current, upcoming, picture = upcoming, next(frames, None), None
        start, duration, frame = current
        if number and not upcoming and cutoff > start + 2 * duration:
            raise Unreadable(f"it ends at {start:.2f} s, before its timestamps do; encode it again")
        if picture is None:
            picture = convert(frame)
        yield picture


def suits_decord(view: View) -> bool:
    """decord darkens what it scales to an even width, and reads far ahead in a long file."""
    media = view.media
    is_exact = view.scaled == (media.height, media.width) or view.scaled[1] % 2 == 1
    return media.plain and is_exact and media.duration < min(2 * view.shape[0] * view.step, 300 / media.rate)


def read_with_decord(root: Path, view: View) -> Frames | None:
    """None if decord is absent or has any complaint. It hides damage, so PyAV then judges the file."""
    try:
        import decord
    except (ImportError, OSError, RuntimeError):
        return None
    indices = [int(cutoff * view.media.rate) for cutoff in view.cutoffs()]
    height, width = view.scaled
    decord.logging.set_level(decord.logging.ERROR)
    try:
        with _captured_stderr() as complaints:
            reader = decord.VideoReader(
                str((root / view.path).absolute()), width=width, height=height, num_threads=1
            )
            frames = reader.get_batch(indices).asnumpy() if len(reader) == view.media.frames else None
            del reader
            if frames is None or os.fstat(complaints.fileno()).st_size:
                return None
    except (decord.DECORDError, RuntimeError, AssertionError, IndexError):
        return None
    return np.ascontiguousarray(_crop(frames, view))


@contextmanager
def _captured_stderr() -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        original = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield file
        finally:
            os.dup2(original, 2)
            os.close(original)
