"""Files that the user gives to `generate`, read exactly as the dataset's are."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from reeltune.config.section import Shape
from reeltune.data.frames import read_view
from reeltune.data.pixels import Frames, Tracks
from reeltune.data.plan import _view
from reeltune.data.probe import Unreadable, probe
from reeltune.data.records import Media
from reeltune.errors import UserError


def read_image(path: Path, height: int, width: int) -> Frames:
    """A picture, or a video's first frame, centre-cropped: [1, H, W, 3]."""
    try:
        with Image.open(path) as image:
            return np.array(ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (width, height)))[
                None
            ]
    except OSError as error:
        raise UserError(f"{path} cannot be used: {error}.") from None


def read_control(path: Path, shape: Shape, fps: float) -> tuple[Frames, Tracks | None]:
    """The start of a video at `fps`, centre-cropped, and its tracks if a file of them lies beside it."""
    try:
        media = Media(path=path.name, sha256="", **probe(path))
        if (shape[0] - 1) / fps >= media.duration:
            raise Unreadable(f"it is too short for {shape[0]} frames at {fps:g} fps")
        return read_view(path.parent, _view(media, shape, fps), *shape[1:]), None
    except Unreadable as error:
        raise UserError(f"{path} cannot be used: {error}.") from None
