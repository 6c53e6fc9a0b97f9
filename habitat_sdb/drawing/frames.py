"""Composes an episode's frames: view, panorama, instruction, map and SDB's weights."""

import math
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageChops, ImageOps

from habitat_sdb.data import boxes
from habitat_sdb.data.angles import camera_axes, direction_of, wrap
from habitat_sdb.data.houses import House
from habitat_sdb.drawing.canvas import (
    AGENT,
    BACKGROUND,
    CARD,
    FAILURE,
    MUTED,
    REFERENCE,
    SHADOW,
    TEXT,
    Box,
    Canvas,
)
from habitat_sdb.drawing.top_down import TopDownMap
from habitat_sdb.drawing.trace import EpisodeTrace, Moment, moments
from habitat_sdb.envs.metrics import Scores
from habitat_sdb.vision.cameras import focal_length
from habitat_sdb.vision.rays import Rays
from habitat_sdb.vision.sources.base import CameraPose, Intrinsics, PictureSource

_VIEW_VFOV_DEG = 62
_OUTLINE = ((-1, -1), (1, -1), (1, 1), (-1, 1), (-1, -1))


class Layout(NamedTuple):
    """Where each panel of a frame lies."""

    size: tuple[int, int]
    view: Box
    panorama: Box
    instruction: Box
    map: Box
    weights: Box


_WIDE = Layout(
    (1280, 720),
    view=Box(20, 20, 816, 460),
    panorama=Box(20, 492, 816, 196),
    instruction=Box(848, 20, 412, 190),
    map=Box(848, 222, 412, 334),
    weights=Box(848, 568, 412, 120),
)
_TALL = Layout(
    (640, 720),
    view=Box(12, 112, 616, 268),
    panorama=Box(12, 388, 616, 120),
    instruction=Box(12, 12, 616, 92),
    map=Box(12, 516, 320, 172),
    weights=Box(340, 516, 288, 172),
)


class FrameRenderer:
    """Draws one agent's episode. `scores` is empty on a test split; `label` says where the pictures come from."""

    def __init__(
        self,
        trace: EpisodeTrace,
        house: House,
        source: PictureSource,
        scores: Scores,
        label: str,
        size: tuple[int, int],
        device: torch.device,
        oversample: bool = True,
    ):
        self._trace = trace
        self._house = house
        self._source = source
        self._scores = scores
        self._size = size
        self._trajectory = trace.trajectory
        self._layout = layout = _WIDE if size[0] > 1.25 * size[1] else _TALL
        # Drawing at twice the size and shrinking smooths every edge.
        self._oversampling = 2 if oversample and size[1] <= 1080 else 1
        scale = self._oversampling * min(size[0] / layout.size[0], size[1] / layout.size[1])
        pixels = round(layout.size[0] * scale), round(layout.size[1] * scale)
        self._backdrop = canvas = Canvas(Image.new("RGB", pixels, BACKGROUND), scale)

        has_weights = bool(trace.decisions[0].hypothesis_weights)
        left, top = layout.map.at(0, 0)
        right, bottom = layout.weights.at(layout.weights.width, layout.weights.height)
        map_box = layout.map if has_weights else Box(left, top, right - left, bottom - top)
        self._map = TopDownMap(map_box, house, trace.episode.path, self._trajectory)
        self._map.draw_background(canvas, source)
        self._card(layout.instruction, "INSTRUCTION")
        text_box = Box(*layout.instruction.at(14, 32), layout.instruction.width - 28, layout.instruction.height - 38)
        canvas.paragraph(text_box, trace.episode.instruction, 24)
        if has_weights:
            self._card(layout.weights, "SDB HYPOTHESIS WEIGHTS")
        canvas.text(
            (layout.view.left, 704),
            f"{trace.title}  |  episode {trace.episode.instr_id}  |  {label}",
            12,
            MUTED,
        )

        width, height = canvas.pixels(layout.panorama)
        self._strip_rays = Rays.of_strip(width, height, device)
        self._strip: tuple[int, Image.Image] | None = None

    def frames(self, fps: int) -> Iterator[Image.Image]:
        """Yields the frames of a video in which the camera glides."""
        for moment, repeats in groupby(moments(self._trace, self._house, fps)):
            frame = self._frame(moment)
            yield from (frame for _ in repeats)

    def stills(self) -> Iterator[Image.Image]:
        """Yields one frame for each decision, and one for the outcome."""
        for _, shown in groupby(moments(self._trace, self._house, 1), lambda moment: (moment.decision, moment.ended)):
            yield self._frame(next(shown))

    def _card(self, box: Box, heading: str) -> None:
        self._backdrop.rectangle(box, CARD)
        self._backdrop.text(box.at(14, 18), heading, 12, MUTED)

    def _frame(self, moment: Moment) -> Image.Image:
        canvas = self._backdrop.copy()
        self._draw_view(canvas, moment)
        self._draw_panorama(canvas, moment)
        self._draw_weights(canvas, moment)
        self._map.draw_agent(canvas, moment)
        frame = canvas.image.reduce(self._oversampling)
        return frame if frame.size == self._size else ImageOps.pad(frame, self._size, color=BACKGROUND)

    def _draw_view(self, canvas: Canvas, moment: Moment) -> None:
        box = self._layout.view
        decision = self._trace.decisions[moment.decision]
        width, height = canvas.pixels(box)
        axes = camera_axes(moment.heading, moment.elevation)
        ends = self._trajectory[moment.reached : moment.reached + 2]
        offset_N3 = moment.position - self._house.position_N3[ends]
        nearer = int(np.linalg.norm(offset_N3, axis=1).argmin())
        pose = CameraPose(self._house, ends[nearer], offset_N3[nearer], axes)
        canvas.paste(self._source.picture(pose, Intrinsics(width, height, focal_length(height, _VIEW_VFOV_DEG))), box)

        action = ["stop", "move"][len(decision.route)] if len(decision.route) < 2 else f"{len(decision.route)} hops"
        canvas.label(box.at(12, 26), f"step {moment.decision + 1}: {action}", 17, TEXT, 0)
        if decision.stop_probability is not None:
            canvas.label(box.at(box.width - 12, 26), f"stop {decision.stop_probability:.0%}", 17, TEXT, 1)
        if decision.thought and not moment.ended:
            card = Box(*box.at(12, box.height - 92), box.width - 24, 80)
            canvas.rectangle(card, SHADOW)
            canvas.text(card.at(12, 14), "THOUGHT", 11, MUTED)
            canvas.paragraph(Box(*card.at(12, 24), card.width - 24, 52), decision.thought, 18)
        if moment.ended and self._trace.predicted_object.direction:
            self._draw_predicted_object(canvas, box)
        if moment.ended and self._scores:
            verdict, colour = ("Success", REFERENCE) if self._scores["sr"] else ("Failure", FAILURE)
            text = f"{verdict}: {self._scores['ne']:.1f} m from the goal, SPL {self._scores['spl']:.0%}"
            canvas.label(box.at(box.width / 2, box.height - 40), text, 24, colour)

    def _draw_predicted_object(self, canvas: Canvas, view: Box) -> None:
        """Outlines the named object. The camera has turned to it, so it is in the middle."""
        predicted_object = self._trace.predicted_object
        zoom = focal_length(round(view.height), _VIEW_VFOV_DEG) / boxes.FOCAL
        height, width = np.minimum(
            np.multiply(predicted_object.size or (0.1, 0.075), (boxes.HEIGHT, boxes.WIDTH)) * zoom, view.height - 120
        )
        colour = AGENT if "rgs" not in self._scores else REFERENCE if self._scores["rgs"] else FAILURE
        corners = [view.at((view.width + x * width) / 2, (view.height + y * height) / 2) for x, y in _OUTLINE]
        canvas.line(corners, colour, 3)
        name = "object" if predicted_object.object_id is None else f"object {predicted_object.object_id}"
        canvas.label((corners[0][0], corners[0][1] - 16), name, 15, colour, 0)

    def _draw_panorama(self, canvas: Canvas, moment: Moment) -> None:
        """Draws the view all round the last viewpoint reached, with the agent's heading in the middle."""
        box = self._layout.panorama
        here = self._trajectory[moment.reached]
        position_N3 = self._house.position_N3
        if self._strip is None or self._strip[0] != here:
            strip = self._source.look([CameraPose(self._house, here)], self._strip_rays)[0]
            self._strip = here, Image.fromarray(strip.cpu().numpy())
        picture = self._strip[1]
        canvas.paste(ImageChops.offset(picture, -round(moment.heading / math.tau * picture.width), 0), box)

        probabilities = self._trace.decisions[moment.decision].probabilities
        deciding_here = moment.reached == sum(
            len(earlier.route) for earlier in self._trace.decisions[: moment.decision]
        )
        for neighbour in np.flatnonzero(self._house.joined_NN[here]).tolist():
            heading, elevation = direction_of(position_N3[neighbour] - position_N3[here])
            across = box.width * (0.5 + float(wrap(heading - moment.heading)) / math.tau)
            down = box.height / 2 - box.width * float(elevation) / math.tau
            x, y = box.at(min(max(across, 22), box.width - 22), min(max(down, 14), box.height - 40))
            chosen = self._trajectory[moment.reached + 1 : moment.reached + 2] == [neighbour]
            canvas.disc((x, y), 11 if chosen else 8, AGENT if chosen else SHADOW, TEXT)
            if deciding_here and neighbour in probabilities:
                canvas.label((x, y + 25), f"{probabilities[neighbour]:.0%}", 13, AGENT if chosen else TEXT)

    def _draw_weights(self, canvas: Canvas, moment: Moment) -> None:
        box = self._layout.weights
        weights = list(self._trace.decisions[moment.decision].hypothesis_weights)
        for slot, weight in enumerate(weights):
            pitch = (box.height - 40) / len(weights)
            size = min(14, 0.7 * pitch)
            middle = 32 + pitch * (slot + 0.5)
            colour = AGENT if slot == weights.index(max(weights)) else MUTED
            canvas.text(box.at(14, middle), f"shift {slot}" if slot else "anchor", size, colour)
            track = Box(*box.at(72, middle - size / 2), box.width - 136, size)
            canvas.rectangle(track, BACKGROUND, 3)
            canvas.rectangle(track._replace(width=track.width * weight), colour, 3)
            canvas.text(box.at(box.width - 14, middle), f"{weight:.3f}", size, colour, "rm")
