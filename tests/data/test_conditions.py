"""Control videos, reference images and tracks line up with their clip, in time and in space."""

import numpy as np
import pytest

from reeltune.config.data import DataSettings
from reeltune.data.frames import read_samples
from reeltune.data.ingest import ingest
from reeltune.data.inputs import read_control
from reeltune.data.plan import plan
from reeltune.data.probe import frame_starts
from reeltune.digests import Memo
from reeltune.families.ltx import STARTER
from tests.data import card
from tests.data.helpers import GOOD, put


def fate(root, task, **values):
    settings = DataSettings(default_caption="x", buckets=[(8, 64, 64)], windows="all", **values)
    with Memo() as memo:
        (only,) = plan(ingest(root, settings, memo), settings, STARTER.geometry, task).fates
    return only


def test_a_control_video_of_another_rate_and_rotation_gets_its_targets_times_and_crop(tmp_path):
    put(tmp_path, "a.mp4", GOOD / "fps60.mp4")
    put(tmp_path, "control/a.mp4", GOOD / "phone_rotated_90.mp4")
    put(tmp_path, "reference/a.jpg", GOOD / "exif_rotated.jpg")
    samples = fate(tmp_path, "pose", resize="random_crop").samples
    assert len({sample.video.corner for sample in samples}) > 1
    for sample, pixels in zip(samples, read_samples(tmp_path, samples), strict=True):
        assert card.faults(pixels.control, 8, sample.start) == []
        assert np.abs(pixels.control.astype(int) - pixels.video).mean() < 1.5
        assert np.abs(pixels.image[0, :20].astype(int) - pixels.video[0, :20]).mean() < 3


@pytest.mark.parametrize("name", ["phone_rotated_90.mp4", "variable_rate.mp4"])
def test_tracks_are_taken_at_the_samples_frames_and_in_its_pixels(tmp_path, name):
    starts = np.array(frame_starts(put(tmp_path, "a.mp4", GOOD / name)))
    points = np.zeros((len(starts), 4, 2))
    points[:, 0], points[:, 1], points[:, 2] = (79.5, 59.5), (5, 60), (80, 60)  # middle, cropped off, hidden
    points[:, 3, 0], points[:, 3, 1] = 80, 30 * starts  # tells the time
    visible = np.tile([True, True, False, True], (len(starts), 1))
    np.savez(tmp_path / "a.tracks.npz", tracks=points[None], visibility=visible[None])
    samples = fate(tmp_path, "trajectory").samples
    windows = [pixels.tracks for pixels in read_samples(tmp_path, samples)]
    for sample, tracks in zip(samples, windows, strict=True):
        assert np.allclose(tracks.points[:, 0], 31.5, atol=0.51)
        assert tracks.visible.tolist() == [[True, False, False, True]] * 8
        times = ((tracks.points[:, 3, 1] + 0.5) * 120 / 64 - 0.5) / 30
        assert np.allclose(times, sample.start + np.arange(8) / 8, atol=0.07 if "variable" in name else 1e-4)
    assert np.array_equal(read_control(tmp_path / "a.mp4", (8, 64, 64), 8)[1].points, windows[0].points)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"tracks": np.zeros((10, 3, 2))}, "it has 10 frames and the video has 72"),
        ({"tracks": np.zeros((72, 3, 2)), "visibility": np.ones((3, 72))}, "must hold tracks [T, N, 2]"),
        ({"tracks": np.array([{}])}, "plain numbers"),
        ({"points": np.zeros(1)}, "no array named tracks (found: points)"),
    ],
)
def test_bad_tracks_set_the_clip_aside_only_where_they_are_used(tmp_path, arrays, cause):
    put(tmp_path, "a.mp4")
    np.savez(tmp_path / "a.tracks.npz", **arrays)
    assert cause in fate(tmp_path, "trajectory").reason
    assert fate(tmp_path, "t2v").reason is None
