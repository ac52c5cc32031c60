"""Files that the user gives to `generate`, read exactly as the dataset's are."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from reeltune.config.section import Shape
from reeltune.data.buckets import frame_view
from reeltune.data.frames import read_views
from reeltune.data.layouts.folder import frames_in
from reeltune.data.limits import Unreadable
from reeltune.data.pixels import Frames, Tracks
from reeltune.data.probe import probe
from reeltune.data.records import Media
from reeltune.data.tracks import read_tracks
from reeltune.errors import UserError


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        raise UserError(f"{path} cannot be used: {error}.") from None


def _media(path: Path, fps: float) -> Media:
    if path.is_dir() and not frames_in(path):
        raise Unreadable("it is a folder without pictures")
    facts = probe(path)
    if path.is_dir():
        facts |= {"rate": fps, "duration": facts["frames"] / fps}
    return Media(path=path.name, sha256="", **facts)


def read_image(path: Path, height: int, width: int) -> Frames:
    """A picture, or a video's first frame, centre-cropped: [1, H, W, 3]."""
    with _blaming(path):
        return next(read_views(path.parent, [frame_view(_media(path, 1), (1, height, width), 0, 1e-3)]))


def read_control(path: Path, shape: Shape, fps: float) -> tuple[Frames, Tracks | None]:
    """The start of a video at `fps`, centre-cropped, and its tracks if a file of them lies beside it."""
    with _blaming(path):
        media = _media(path, fps)
        if (length := media.length(1 / fps)) < shape[0]:
            raise Unreadable(
                f"it is too short: it gives {length} frames at {fps:g} fps and {shape[0]} are needed. "
                "Give a longer video, or ask for fewer frames"
            )
        view = frame_view(media, shape, 0, 1 / fps)
        frames = next(read_views(path.parent, [view]))
    beside = path.with_name(f"{path.stem}.tracks.npz")
    with _blaming(beside):
        return frames, next(read_tracks(path.parent, beside.name, [view])) if beside.exists() else None
