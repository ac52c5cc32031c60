"""HDR and transparency, brought to the opaque SDR pixels that the models were trained on."""

import numpy as np
from numpy.typing import NDArray

from reeltune.data.pixels import Frames

PQ, HLG = 16, 18  # FFmpeg's codes for the transfer functions
REFERENCE_WHITE = 203  # cd/m², from ITU-R BT.2408
KNEE = 0.7  # of reference white; brighter light is compressed
BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)

Light = NDArray[np.floating]


def _from_pq(signal: Light) -> Light:
    root = signal ** (1 / 78.84375)
    light: Light = 10_000 * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (
        1 / 0.1593017578
    )
    return light


def _from_hlg(signal: Light) -> Light:
    """As a display of 1,000 cd/m² shows it."""
    scene = np.where(
        signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    )
    light: Light = 1000 * scene * ((scene * BT2020_LUMA).sum(-1, keepdims=True)) ** 0.2
    return light


def tone_map(picture: NDArray[np.generic], transfer: int, wide_gamut: bool) -> Frames:
    """16-bit PQ or HLG [H, W, 3] to BT.709. Highlights roll off with their hue kept."""
    signal = picture.astype(np.float32) / 65535
    light = (_from_pq(signal) if transfer == PQ else _from_hlg(signal)) / REFERENCE_WHITE
    if wide_gamut:
        light = np.maximum(light @ BT2020_TO_BT709.T, 0)
    peak = np.maximum(light.max(-1, keepdims=True), KNEE)
    excess = (peak - KNEE) / (1 - KNEE)
    light = light * (KNEE + (1 - KNEE) * excess / (1 + excess)) / peak
    mapped: Frames = np.rint(255 * light ** (1 / 2.4)).astype(np.uint8)
    return mapped


def over_white(rgba: NDArray[np.generic]) -> Frames:
    values = rgba.astype(np.float32)
    opaque: Frames = np.rint(255 + (values[..., :3] - 255) * values[..., 3:] / 255).astype(np.uint8)
    return opaque
