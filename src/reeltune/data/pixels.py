"""Decoded pixels, as they pass between the data code and a model family."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Frames = NDArray[np.uint8]  # [F, H, W, 3], RGB


@dataclass(frozen=True)
class Tracks:
    points: NDArray[np.float32]  # [F, N, 2]: x and y in the sample's pixels
    visible: NDArray[np.bool_]  # [F, N]


@dataclass(frozen=True)
class Pixels:
    """One sample at its bucket's size."""

    video: Frames
    control: Frames | None = None  # at the video's frame times, with its crop
    image: Frames | None = None  # a reference image, [1, H, W, 3]
    tracks: Tracks | None = None  # precomputed by the user


def psnr(first: Frames, second: Frames) -> float:
    """Peak signal-to-noise ratio in decibels, capped at 100 for equal frames."""
    error = np.mean([np.square(a.astype(np.float32) - b).mean() for a, b in zip(first, second, strict=True)])
    return float(min(100, 10 * np.log10(255**2 / max(float(error), 1e-10))))
