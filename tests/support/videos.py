"""Reading colour and direction out of a video of a ball."""

import av
import numpy as np

from reeltune.data.balls import BACKGROUND, COLOURS, DIRECTIONS, TRAVEL, caption


def read_mp4(path):
    with av.open(path) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def describe_ball(frames):
    """The caption that fits the pixels, or None if there is no ball or it hardly moves."""
    is_ball = np.abs(frames.astype(int) - BACKGROUND).max(axis=-1) > 90
    if not is_ball.any(axis=(1, 2)).all():
        return None
    colour = min(COLOURS, key=lambda name: np.linalg.norm(frames[is_ball].mean(axis=0) - COLOURS[name]))
    first, last = (np.argwhere(mask).mean(axis=0)[::-1] for mask in is_ball[[0, -1]])
    direction = max(DIRECTIONS, key=lambda name: (last - first) @ DIRECTIONS[name])
    return caption(colour, direction) if (last - first) @ DIRECTIONS[direction] > TRAVEL / 2 else None
