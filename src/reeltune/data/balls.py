"""The demo's dataset: coloured balls crossing a dark field."""

import itertools
import random
from pathlib import Path

import numpy as np

from reeltune.data.mp4 import write_mp4
from reeltune.data.pixels import Frames

COLOURS = {"red": (225, 45, 45), "green": (45, 200, 70), "blue": (55, 85, 235)}
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
BACKGROUND = (24, 24, 28)
FRAMES, SIDE, FPS = 9, 64, 8
RADIUS, TRAVEL = 10, 36


def caption(colour: str, direction: str) -> str:
    return f"a {colour} ball moves {direction}"


PROMPTS = [caption(colour, direction) for colour, direction in itertools.product(COLOURS, DIRECTIONS)]


def draw_ball(colour: tuple[int, int, int], direction: str, offset: tuple[float, float] = (0, 0)) -> Frames:
    """A ball whose path is centred `offset` pixels (right, down) from the middle."""
    along = np.linspace(-TRAVEL / 2, TRAVEL / 2, FRAMES)[:, None, None]
    y, x = np.mgrid[:SIDE, :SIDE] - (SIDE - 1) / 2
    right, down = DIRECTIONS[direction]
    distance = np.hypot(x - offset[0] - right * along, y - offset[1] - down * along)
    cover = np.clip(RADIUS + 0.5 - distance, 0, 1)[..., None]
    frames: Frames = np.rint(cover * colour + (1 - cover) * BACKGROUND).astype(np.uint8)
    return frames


def write_balls(folder: Path, takes: int = 3) -> None:
    """`takes` clips of each colour and direction, with sidecar captions."""
    jitter = random.Random(0)
    for take, colour, direction in itertools.product(range(takes), COLOURS, DIRECTIONS):
        offset = (jitter.uniform(-3, 3), jitter.uniform(-3, 3))
        path = folder / f"{colour}-{direction}-{take}.mp4"
        write_mp4(path, draw_ball(COLOURS[colour], direction, offset), FPS)
        path.with_suffix(".txt").write_text(caption(colour, direction) + "\n")
