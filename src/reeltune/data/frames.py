"""Decoding a sample: only as far as needed, scaled inside the decoder, always uint8."""

from pathlib import Path

import av
import numpy as np

from reeltune.data.pixels import Frames, Pixels
from reeltune.data.probe import Unreadable
from reeltune.data.records import Sample, View


def read_sample(root: Path, sample: Sample) -> Pixels:
    size = sample.bucket[1:]
    return Pixels(
        read_view(root, sample.video, *size),
        sample.control and read_view(root, sample.control, *size),
        sample.image and read_view(root, sample.image, *size),
    )


def read_view(root: Path, view: View, height: int, width: int) -> Frames:
    left, top, across, down = view.crop
    full_height, full_width = round(height / down), round(width / across)
    y, x = round(top * full_height), round(left * full_width)
    wanted, found = set(view.frames), {}
    with av.open(root / view.path) as container:
        for index, frame in enumerate(container.decode(video=0)):
            if index in wanted:
                turns = round(frame.rotation / 90)
                w, h = (full_height, full_width) if turns % 2 else (full_width, full_height)
                scaled = frame.reformat(w, h, "rgb24", interpolation="BICUBIC").to_ndarray()
                found[index] = np.rot90(scaled, turns)[y : y + height, x : x + width]
            if len(found) == len(wanted):
                return np.stack([found[index] for index in view.frames]).astype(np.uint8, copy=False)
    raise Unreadable("it ends before the frames that its index lists")
