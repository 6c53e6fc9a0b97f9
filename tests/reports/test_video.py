import copy

import imageio_ffmpeg
import numpy as np
import pytest
import torch
from PIL import Image, ImageColor

from habitat_sdb.configs.loading import load_config
from habitat_sdb.data.episodes import Episode, PredictedObject
from habitat_sdb.data.folder import open_data
from habitat_sdb.drawing.canvas import AGENT, REFERENCE, Box, Canvas
from habitat_sdb.drawing.frames import FrameRenderer
from habitat_sdb.drawing.move_cards import MoveCard, move_panel
from habitat_sdb.drawing.trace import STOP_MOVE, EpisodeTrace, moments, trace_of_trajectory
from habitat_sdb.drawing.typography import shaped, shaped_width
from habitat_sdb.policies.runtime.decisions import Decision
from habitat_sdb.vision.sources.factory import for_filming, open_source
from tests.reports.scripted import HOSTILE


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
    left, right = frames[0, 50:100, 4:107], frames[0, 50:100, 213:316]
    assert np.abs(left - right).mean() < 8 < left.std()
    # Each run's name stands over its view in its own colour.
    warmth = frames[-1, ..., 0] - frames[-1, ..., 2]
    assert warmth[28:38, :107].max() > 40 and warmth[28:38, 213:].min() < -40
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


def test_the_panel_shows_what_each_hypothesis_would_do(episodes):
    def panel(moves, chosen):
        weights = [1 / len(moves)] * len(moves)
        decision = Decision([moves[chosen]], {}, 0.0, weights, hypothesis_moves=moves, chosen_hypothesis=chosen)
        return move_panel(EpisodeTrace("", episodes[0], [decision, Decision([])]), 0)

    assert [panel(moves, 1).verdict for moves in ([4, 4, 4], [4, 4, 7], [7, 4, 4])] == [
        "they agree",
        "they disagree",
        "they change the move",
    ]
    assert panel([STOP_MOVE, 4], 1).cards == [
        MoveCard(STOP_MOVE, "anchor, weight 0.50", False),
        MoveCard(4, "shift 1, weight 0.50", True),
    ]
    # Of many hypotheses, it keeps the anchor, the chosen one and those that differ.
    many = panel([4, 4, 4, 4, 4, 7, 4, 9], 6)
    assert [card.move for card in many.cards] == [4, 7, 4, 9] and many.heading.startswith("4 OF")


def test_a_stop_is_told_from_the_step_limit(episodes):
    def trace(last):
        return EpisodeTrace("", episodes[0], [Decision([3], {3: 0.9}, 0.1), last])

    lasts = [Decision([], {5: 0.4}, 0.6), Decision([2], {5: 0.4}, 0.6), Decision([], {5: 0.9}, 0.1), Decision([5])]
    assert [trace(last).action(1, "012345") for last in lasts] == [
        "stop",
        "stop, ends at 2",
        "step limit",
        "step limit, ends at 5",
    ]


def test_videos_shape_telugu_and_hindi():
    import matplotlib

    if matplotlib.__version_info__ < (3, 11):
        pytest.skip("needs Matplotlib 3.11")
    # A conjunct stacks or fuses, and so is far narrower than its letters side by side.
    for conjunct, letters in (("ట్ట", "టట"), ("क्ष", "कष")):
        assert shaped_width(conjunct, 40) < 0.8 * shaped_width(letters, 40)
    assert shaped("క", 40).tobytes() != shaped("గ", 40).tobytes()
    for text in HOSTILE:
        canvas = Canvas(Image.new("RGB", (400, 100)), 1)
        canvas.paragraph(Box(0, 0, 400, 100), f"é {text}", 20)
        assert (np.asarray(canvas.image)[..., 0] > 128).sum() > 300


@pytest.mark.parametrize("size", [(1280, 720), (360, 480)])
def test_a_typed_instruction_is_drawn_with_no_goal_even_if_the_agent_never_moves(size):
    config = load_config("demo")
    data = open_data(config.data, "demo")
    house = data.house("demo24")
    device = torch.device("cpu")
    source = open_source(for_filming(config.vision, data, house.scan), data, device)
    episode = Episode("typed", house.scan, "Wait here.", 0.0, (0,))
    decision = Decision([], {1: 0.1}, 0.9, [0.5, 0.5], hypothesis_moves=[1, STOP_MOVE], chosen_hypothesis=1)
    stills = list(FrameRenderer(EpisodeTrace("", episode, [decision]), house, source, {}, "", size, device).stills())
    assert [still.size for still in stills] == [size] * 2
    colours = {colour for _, colour in stills[0].getcolors(size[0] * size[1])}
    assert ImageColor.getrgb(AGENT) in colours and ImageColor.getrgb(REFERENCE) not in colours


def test_viewpoints_that_are_named_by_numbers_are_shown_by_their_names(monkeypatch):
    config = load_config("demo")
    data = open_data(config.data, "demo")
    house = copy.copy(data.house("demo24"))
    house.viewpoints = [str(100 + index) for index in range(len(house))]
    device = torch.device("cpu")
    source = open_source(for_filming(config.vision, data, house.scan), data, device)
    there = int(np.flatnonzero(house.joined_NN[0])[0])
    decisions = [Decision([there], {there: 0.9}, 0.1, [0.5, 0.5], hypothesis_moves=[there, STOP_MOVE]), Decision([])]
    trace = EpisodeTrace("", Episode("typed", house.scan, "Go.", 0.0, (0,)), decisions)
    written = []
    monkeypatch.setattr(Canvas, "text", lambda self, at, text, *_: written.append(text))
    next(FrameRenderer(trace, house, source, {}, "", (320, 180), device).stills())
    assert f"step 1: go to {100 + there}" in written and written.count(str(100 + there)) == 3
    assert all(int(text) >= 100 for text in written if text.isdecimal())


def test_badges_and_labels_are_drawn_at_every_scale():
    for height in range(160, 1090, 22):
        canvas = Canvas(Image.new("RGB", (200, 200)), height / 360)
        for size in (11, 14):
            canvas.badge((20 + height / 97, 20 + height / 89), "7", size, AGENT)
            canvas.label((20 + height / 97, 50), "1%", size)
        assert np.asarray(canvas.image)[..., 0].max() == 255
