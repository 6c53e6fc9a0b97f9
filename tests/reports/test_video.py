import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image

from habitat_sdb.data.episodes import PredictedObject
from habitat_sdb.drawing.canvas import Box, Canvas
from habitat_sdb.drawing.trace import moments, trace_of_trajectory


def read_video(path):
    frames = imageio_ffmpeg.read_frames(str(path))
    about = next(frames)
    return about, np.array([np.frombuffer(frame, np.uint8).reshape(*about["size"][::-1], 3) for frame in frames], int)


def test_a_run_is_filmed_as_h264_and_gif(trained_run, cli, tmp_path):
    options = ["--episode", "24000_0", "--size", "320x180", "--fps", "4", "--out", tmp_path]
    assert cli("video", trained_run, *options)[0] == 0
    about, frames = read_video(tmp_path / "24000_0.mp4")
    assert (about["codec"], about["size"], about["fps"]) == ("h264", (320, 180), 4) and "yuv420p" in about["pix_fmt"]
    assert np.abs(frames[0] - frames[-1])[10:110, 10:200].mean() > 15
    assert Image.open(tmp_path / "24000_0.gif").n_frames > 5


def test_predictions_are_filmed_beside_a_run(trained_run, cli, refused, tmp_path):
    predictions = trained_run / "predictions" / "val_seen.json"
    options = ["--size", "320x180", "--fps", "2", "--out", tmp_path]
    assert cli("video", predictions, "--compare", trained_run, *options)[0] == 0
    _, frames = read_video(tmp_path / "0_0_compared.mp4")
    assert np.abs(frames[0, 40:90, :160] - frames[0, 40:90, 160:]).mean() < 8 < frames[0, 40:90].std()
    assert "holds the episodes nope" in refused("video", trained_run, "--episode", "nope")
    assert "even sides" in refused("video", trained_run, "--size", "321x180")


def test_the_camera_moves_smoothly_through_every_viewpoint(houses, episodes):
    house, path = houses[0], episodes[0].path
    timeline = list(moments(trace_of_trajectory("", episodes[0], path, PredictedObject()), house, 24))
    positions = np.array([moment.position for moment in timeline])
    assert np.linalg.norm(np.diff(positions, axis=0), axis=1).max() < 0.25
    assert np.abs(np.diff([moment.heading for moment in timeline])).max() < 0.25
    for viewpoint in path:
        assert np.linalg.norm(positions - house.position_N3[viewpoint], axis=1).min() == pytest.approx(0, abs=1e-9)


def test_only_as_much_of_an_instruction_is_laid_out_as_can_be_shown(monkeypatch):
    measured, measure = [], Canvas.text_width
    monkeypatch.setattr(Canvas, "text_width", lambda self, *given: measured.append(given) or measure(self, *given))
    Canvas(Image.new("RGB", (400, 100)), 1).paragraph(Box(0, 0, 400, 100), "walk on " * 4000, 20)
    assert len(measured) < 4000
