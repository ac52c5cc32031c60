"""The starters on their real, downloaded encoders, with fewer clips, steps and prompts than the demo."""

import json

import numpy as np
import pytest

from reeltune.config.resolve import resolve
from reeltune.data.balls import BACKGROUND, COLOURS, caption, write_balls
from reeltune.workspace.layout import Workspace
from tests.support.videos import read_mp4
from tests.support.workspaces import QUICK, bare_workspace, run_here

PROMPTS = dict(zip(COLOURS, map(caption, COLOURS, ("left", "right", "up")), strict=True))
STAGES = [f"stage_{stage}" for stage in range(3)]
PARTS = {
    "starter-nova": ["first_frame", "later_frames"],
    "starter-pyramid": [*STAGES, *(f"{stage}/position_{n}" for stage in STAGES for n in range(9))],
}


def colour_of(frames):
    ball = frames[np.abs(frames.astype(int) - BACKGROUND).max(axis=-1) > 90]
    assert 0.02 < len(ball) / frames[..., 0].size < 0.2  # a true ball covers 0.077
    return min(COLOURS, key=lambda name: np.linalg.norm(ball.mean(axis=0) - COLOURS[name]))


@pytest.mark.slow
@pytest.mark.parametrize("name", PARTS)
def test_a_starter_lowers_every_loss_and_draws_the_prompted_colour(name, tmp_path):
    write_balls(tmp_path / "clips", takes=2)
    preset = resolve({}, {"model.name": name}, tmp_path).flat()
    shorter = {"train.steps": 800, "data.val_fraction": 0.2, "decode.prompts": list(PROMPTS.values())}
    settings = {key: preset[key] for key in QUICK} | shorter | {"decode.reconstructions": 0}
    ws = Workspace(bare_workspace(tmp_path / "workspace", tmp_path / "clips", name, settings))
    run_here(ws.root, until="decode")

    first, *_, last = json.loads(ws.history.read_text())
    for key in ("val_loss", *(f"val/{part}" for part in PARTS[name])):
        assert last[key] < first[key] / 2, key
    videos = json.loads((ws.videos / "index.json").read_text())["generated"]
    assert {colour_of(read_mp4(ws.videos / video["file"])): video["prompt"] for video in videos} == PROMPTS
