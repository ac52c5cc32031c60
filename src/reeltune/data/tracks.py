"""Point tracks that the user computed, in CoTracker's arrays."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reeltune.data.limits import MAX_TRACK_BYTES, Unreadable
from reeltune.data.pictures import timed_pictures
from reeltune.data.pixels import Tracks
from reeltune.data.probe import frame_starts
from reeltune.data.records import Media, View


def load_tracks(path: Path) -> Tracks:
    """The whole file, in the source's pixels."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_TRACK_BYTES:
                raise Unreadable(f"it unpacks to more than the limit of {MAX_TRACK_BYTES:,} bytes")
        with np.load(path, allow_pickle=False) as file:
            arrays = {name.removeprefix("pred_"): name for name in file.files}
            if "tracks" not in arrays:
                raise Unreadable(f"it has no array named tracks (found: {', '.join(file.files)})")
            points = file[arrays["tracks"]].astype(np.float32)
            seen = (
                file[arrays["visibility"]] > 0.5
                if "visibility" in arrays
                else np.ones(points.shape[:-1], bool)
            )
    except (OSError, ValueError, TypeError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error):
        raise Unreadable("it is not an .npz file of plain numbers; save it with numpy.savez") from None
    given = f"tracks is {list(points.shape)} and visibility {list(seen.shape)}"
    points = points[0] if points.ndim == 4 and len(points) == 1 else points
    if points.ndim != 3 or points.shape[2] != 2 or _squeezed(seen) != _squeezed(points[..., 0]):
        raise Unreadable(f"it must hold tracks [T, N, 2] and visibility [T, N], but {given}")
    return Tracks(points, seen.reshape(points.shape[:2]))


def _squeezed(array: NDArray[Any]) -> tuple[int, ...]:
    return array.squeeze().shape


def check_length(tracked: int, media: Media) -> None:
    if tracked != media.frames:
        raise Unreadable(f"it has {tracked} frames and the video has {media.frames}; track every frame")


def read_tracks(root: Path, name: str, views: Sequence[View]) -> Iterator[Tracks]:
    """The tracks at each view's frames and in its pixels. Points outside its crop are not visible."""
    media, whole = views[0].media, load_tracks(root / name)
    check_length(len(whole.points), media)
    starts = np.array(_starts(root, media))
    for view in views:
        chosen = np.searchsorted(starts, view.cutoffs(), side="right") - 1
        scale = np.array(view.scaled[::-1]) / (media.width, media.height)
        points = (whole.points[chosen] + 0.5) * scale - 0.5 - view.corner[::-1]  # pixel centres are whole
        inside = ((points >= -0.5) & (points < np.array(view.shape[:0:-1]) - 0.5)).all(-1)
        yield Tracks(
            np.nan_to_num(points, posinf=0, neginf=0).astype(np.float32), whole.visible[chosen] & inside
        )


def _starts(root: Path, media: Media) -> list[float]:
    if "variable" not in media.traits:
        return [index / media.rate for index in range(media.frames)]
    if media.kind == "picture":
        return [start for start, _, _ in timed_pictures(root / media.path)]
    return frame_starts(root / media.path)
