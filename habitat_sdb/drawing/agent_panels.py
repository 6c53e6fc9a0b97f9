"""The panels of a frame that belong to one agent: its view, its panorama and the moves that it weighed."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

from habitat_sdb.data import boxes
from habitat_sdb.data.angles import camera_axes, direction_of, wrap
from habitat_sdb.data.episodes import Direction
from habitat_sdb.data.houses import House
from habitat_sdb.drawing.canvas import BACKGROUND, CARD, FAILURE, MUTED, REFERENCE, SHADOW, TEXT, Box, Canvas
from habitat_sdb.drawing.last_look import last_look
from habitat_sdb.drawing.move_cards import MoveCard, move_panel
from habitat_sdb.drawing.trace import STOP_MOVE, EpisodeTrace, Moment, moments, viewpoint_numbers
from habitat_sdb.envs.metrics import Scores
from habitat_sdb.vision.cameras import focal_length
from habitat_sdb.vision.rays import Rays
from habitat_sdb.vision.sources.base import CameraPose, Intrinsics, PictureSource

_VIEW_VFOV_DEG = 62
_OUTLINE = ((-1, -1), (1, -1), (1, 1), (-1, 1), (-1, -1))


class AgentLayout(NamedTuple):
    """Where one agent's panels lie."""

    view: Box
    panorama: Box
    moves: Box | None = None
    name: Box | None = None


class AgentPanels:
    """Draws one agent's panels. `scores` is empty where the episode has no goal."""

    def __init__(
        self,
        trace: EpisodeTrace,
        scores: Scores,
        colour: str,
        layout: AgentLayout,
        house: House,
        source: PictureSource,
        backdrop: Canvas,
        device: torch.device,
    ) -> None:
        self._trace = trace
        self._scores = scores
        self._colour = colour
        self._layout = layout
        self._house = house
        self._numbers = viewpoint_numbers(house)
        self._source = source
        self._trajectory = trace.trajectory
        self._hops_before = np.cumsum([0, *(len(decision.route) for decision in trace.decisions)]).tolist()
        self._strip_rays = Rays.of_strip(*backdrop.pixels(layout.panorama), device)
        self._last_look = last_look(trace, house, source, device)
        self._latest_strip: tuple[int, Image.Image] | None = None
        if layout.name:
            backdrop.fitted_text(layout.name.at(0, layout.name.height / 2), trace.title, layout.name.width, 30, colour)

    def moments(self, fps: int) -> Iterator[Moment]:
        return moments(self._trace, self._house, fps, self._last_look)

    def candidates(self, moment: Moment) -> list[int]:
        """Returns the viewpoints whose numbers the panels show, for the map to show too."""
        if not self._is_deciding(moment):
            return []
        cards = move_panel(self._trace, moment.decision).cards if self._layout.moves else []
        return [*self._neighbours(moment), *(card.move for card in cards if card.move != STOP_MOVE)]

    def draw(self, canvas: Canvas, moment: Moment, before: Moment | None) -> None:
        """Redraws the panels that have changed since `before`, the moment that the canvas shows."""
        if moment == before:
            return
        self._draw_view(canvas, moment)
        if before is None or moment._replace(position=before.position) != before:
            self._draw_panorama(canvas, moment)
        if self._layout.moves and (before is None or moment.decision != before.decision):
            self._draw_moves(canvas, self._layout.moves, moment.decision)

    def _is_deciding(self, moment: Moment) -> bool:
        """Whether the agent is still at the viewpoint where it made the moment's decision."""
        return moment.reached == self._hops_before[moment.decision] and not moment.ended

    def _neighbours(self, moment: Moment) -> list[int]:
        return np.flatnonzero(self._house.joined_NN[self._trajectory[moment.reached]]).tolist()

    def _direction(self, here: int, there: int) -> Direction:
        heading, elevation = direction_of(self._house.position_N3[there] - self._house.position_N3[here])
        return float(heading), float(elevation)

    def _strip(self, viewpoint: int, heading: float) -> Image.Image:
        """Returns the view all round a viewpoint, with `heading` in the middle."""
        if self._latest_strip is None or self._latest_strip[0] != viewpoint:
            pixels = self._source.look([CameraPose(self._house, viewpoint)], self._strip_rays)[0]
            self._latest_strip = viewpoint, Image.fromarray(pixels.cpu().numpy())
        strip = self._latest_strip[1]
        # A crop and a paste take a fraction of the time of ImageChops.offset.
        shift = round(heading / math.tau * strip.width) % strip.width
        turned = strip.crop((shift, 0, shift + strip.width, strip.height))
        turned.paste(strip, (strip.width - shift, 0))
        return turned

    def _draw_view(self, canvas: Canvas, moment: Moment) -> None:
        box = self._layout.view
        width, height = canvas.pixels(box)
        ends = self._trajectory[moment.reached : moment.reached + 2]
        offset_N3 = moment.position - self._house.position_N3[ends]
        nearer = int(np.linalg.norm(offset_N3, axis=1).argmin())
        pose = CameraPose(self._house, ends[nearer], offset_N3[nearer], camera_axes(moment.heading, moment.elevation))
        canvas.paste(self._source.picture(pose, Intrinsics(width, height, focal_length(height, _VIEW_VFOV_DEG))), box)

        decision = self._trace.decisions[moment.decision]
        action = self._trace.action(moment.decision, self._numbers)
        canvas.label(box.at(12, 26), f"step {moment.decision + 1}: {action}", 17, TEXT, 0)
        if moment.ended:
            self._draw_outcome(canvas, box)
            return
        if decision.stop_probability is not None:
            canvas.label(box.at(box.width - 12, 26), f"stop {decision.stop_probability:.0%}", 17, TEXT, 1)
        if decision.thought:
            _draw_note(canvas, Box(*box.at(12, box.height - 92), box.width - 24, 80), "THOUGHT", decision.thought)

    def _draw_outcome(self, canvas: Canvas, view: Box) -> None:
        if self._trace.predicted_object.direction:
            self._draw_predicted_object(canvas, view)
        if self._trace.error:
            _draw_note(canvas, Box(*view.at(12, 52), view.width - 24, 80), "THE AGENT RAISED", self._trace.error)
        if self._scores:
            verdict, colour = ("Success", REFERENCE) if self._scores["sr"] else ("Failure", FAILURE)
            text = f"{verdict}: {self._scores['ne']:.1f} m from the goal, SPL {self._scores['spl']:.0%}"
            canvas.label(view.at(view.width / 2, view.height - 32), text, min(24, view.width / 23), colour)

    def _draw_predicted_object(self, canvas: Canvas, view: Box) -> None:
        """Outlines the named object. The camera has turned to it, so it is in the middle."""
        predicted_object = self._trace.predicted_object
        zoom = focal_length(round(view.height), _VIEW_VFOV_DEG) / boxes.FOCAL
        size = np.multiply(predicted_object.size or (0.1, 0.075), (boxes.HEIGHT, boxes.WIDTH))
        height, width = np.minimum(size * zoom, view.height - 120)
        colour = self._colour
        if "rgs" in self._scores:
            colour = REFERENCE if self._scores["rgs"] else FAILURE
        corners = [view.at((view.width + x * width) / 2, (view.height + y * height) / 2) for x, y in _OUTLINE]
        canvas.line(corners, colour, 3)
        name = "object" if predicted_object.object_id is None else f"object {predicted_object.object_id}"
        canvas.label((corners[0][0], corners[0][1] - 16), name, 15, colour, 0)

    def _draw_panorama(self, canvas: Canvas, moment: Moment) -> None:
        """Draws the view all round the last viewpoint reached, with the agent's heading in the middle."""
        box = self._layout.panorama
        here = self._trajectory[moment.reached]
        canvas.paste(self._strip(here, moment.heading), box)
        size = 14 if box.height > 150 else 11
        probabilities = self._trace.decisions[moment.decision].probabilities if self._is_deciding(moment) else {}
        coming = self._trajectory[moment.reached + 1 : moment.reached + 2]
        # The next viewpoint goes last, so that nothing covers it.
        for neighbour in sorted(self._neighbours(moment), key=coming.count):
            heading, elevation = self._direction(here, neighbour)
            across = box.width * (0.5 + float(wrap(heading - moment.heading)) / math.tau)
            down = box.height / 2 - box.width * elevation / math.tau
            x, y = box.at(min(max(across, 26), box.width - 26), min(max(down, size), box.height - 3 * size))
            canvas.badge((x, y), self._numbers[neighbour], size, self._colour if neighbour in coming else None)
            if neighbour in probabilities:
                canvas.label((x, y + 1.8 * size), f"{probabilities[neighbour]:.0%}", size)

    def _draw_moves(self, canvas: Canvas, box: Box, step: int) -> None:
        panel = move_panel(self._trace, step)
        canvas.rectangle(box, CARD)
        if not panel.cards:
            return
        canvas.text(box.at(14, 18), panel.heading, 12, MUTED)
        canvas.text(box.at(box.width - 14, 18), panel.verdict, 15, self._colour if panel.notable else TEXT, "rm")
        pitch = (box.width - 18) / max(len(panel.cards), 3)
        for number, card in enumerate(panel.cards):
            self._draw_card(canvas, Box(*box.at(14 + number * pitch, 36), pitch - 10, box.height - 62), card, step)

    def _draw_card(self, canvas: Canvas, box: Box, card: MoveCard, step: int) -> None:
        """Draws the way that a move leads, cut from the panorama."""
        if card.chosen:
            canvas.rectangle(Box(*box.at(-3, -3), box.width + 6, box.height + 6), self._colour, 4)
        if card.move == STOP_MOVE:
            canvas.rectangle(box, BACKGROUND, 2)
            canvas.text(box.at(box.width / 2, box.height / 2), "stop", 22, TEXT, "mm")
        else:
            here = self._trajectory[self._hops_before[step]]
            first_hop = int(self._house.first_hop_NN[here, card.move])
            strip = self._strip(here, self._direction(here, first_hop)[0])
            canvas.paste(ImageOps.fit(strip, canvas.pixels(box), bleed=0.12), box)
            canvas.badge(
                box.at(box.width / 2, box.height - 17),
                self._numbers[card.move],
                14,
                self._colour if card.chosen else None,
            )
        colour = self._colour if card.chosen else MUTED
        canvas.fitted_text(box.at(0, box.height + 14), card.caption, box.width, 13, colour)


def _draw_note(canvas: Canvas, box: Box, heading: str, text: str) -> None:
    canvas.rectangle(box, SHADOW)
    canvas.text(box.at(12, 14), heading, 11, MUTED)
    canvas.paragraph(Box(*box.at(12, 24), box.width - 24, box.height - 28), text, 18)
