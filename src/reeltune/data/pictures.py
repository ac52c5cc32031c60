"""Stills, animated pictures and folders of frames, through Pillow."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps, ImageSequence, UnidentifiedImageError

from reeltune.data.limits import MAX_PIXELS, Unreadable, check_picture
from reeltune.data.pixels import Frames
from reeltune.data.workers import heartbeat

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF")
ANIMATED = ("PNG", "WEBP", "AVIF", "GIF")  # the further frames of the others are pages and previews


@contextmanager
def open_picture(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as image:
            check_picture(*image.size)
            yield image
    except Image.DecompressionBombError:
        raise Unreadable(f"it is above the limit of {MAX_PIXELS:,} pixels; scale it down") from None
    except UnidentifiedImageError:
        raise Unreadable("it is no picture that Pillow reads; convert it to PNG or JPEG") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise Unreadable(f"it is damaged or cut short: {cause}") from None


def timed_pictures(path: Path) -> Iterator[tuple[float, float, Image.Image]]:
    """Each frame, upright, after its start and its duration in seconds."""
    with open_picture(path) as image:
        start = 0.0
        for frame in ImageSequence.Iterator(image) if image.format in ANIMATED else [image]:
            heartbeat()
            upright = ImageOps.exif_transpose(frame)
            duration = (frame.info.get("duration") or 100) / 1000
            yield start, duration, upright
            start += duration


def scale_picture(image: Image.Image, height: int, width: int) -> Frames:
    """The antialiased bicubic of torchvision's `Resize`, without importing torch."""
    return np.asarray(_to_srgb(image).resize((width, height), Image.Resampling.BICUBIC))


def _to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert(
            "RGB"
        )
    if profile and image.mode in ("RGB", "CMYK"):
        with suppress(ImageCms.PyCMSError, OSError):  # viewers ignore a bad profile too
            source, target = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, source, target, outputMode="RGB") or image
    return image.convert("RGB")
