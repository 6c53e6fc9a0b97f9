"""Lays out an episode's frames, for one agent or for two side by side."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from PIL import Image, ImageOps

from habitat_sdb.data.houses import House
from habitat_sdb.drawing.agent_panels import AgentLayout, AgentPanels
from habitat_sdb.drawing.canvas import AGENT, BACKGROUND, CARD, MUTED, OTHER_AGENT, Box, Canvas
from habitat_sdb.drawing.top_down import TopDownMap
from habitat_sdb.drawing.trace import EpisodeTrace, Moment
from habitat_sdb.envs.metrics import Scores
from habitat_sdb.vision.sources.base import PictureSource


class Layout(NamedTuple):
    """Where each panel of a frame lies."""

    size: tuple[int, int]
    instruction: Box
    map: Box
    agents: list[AgentLayout]


def _wide_layout(with_moves: bool) -> Layout:
    agent = AgentLayout(Box(20, 20, 816, 460), Box(20, 492, 816, 196), Box(848, 538, 412, 150) if with_moves else None)
    return Layout((1280, 720), Box(848, 20, 412, 160), Box(848, 192, 412, 334 if with_moves else 496), [agent])


def _tall_layout(with_moves: bool) -> Layout:
    agent = AgentLayout(Box(12, 112, 616, 240), Box(12, 360, 616, 120), Box(340, 488, 288, 200) if with_moves else None)
    return Layout((640, 720), Box(12, 12, 616, 92), Box(12, 488, 320 if with_moves else 616, 200), [agent])


def _comparing_layout(with_moves: bool) -> Layout:
    """Returns two agents' columns, with one map between them."""
    view_height = 280 if with_moves else 426
    agents = [
        AgentLayout(
            view=Box(left, 154, 412, view_height),
            panorama=Box(left, 162 + view_height, 412, 100),
            moves=Box(left, 550, 412, 138) if with_moves else None,
            name=Box(left, 112, 412, 38),
        )
        for left in (16, 852)
    ]
    return Layout((1280, 720), Box(16, 12, 1248, 92), Box(440, 116, 400, 572), agents)


class FrameRenderer:
    """Draws an agent's episode, and beside it any `other` agent's.

    Scores are empty where the episode has no goal. `label` says where the pictures come from.
    """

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
        other: tuple[EpisodeTrace, Scores] | None = None,
    ):
        agents = {AGENT: (trace, scores)}
        lay_out = _wide_layout if size[0] > 1.25 * size[1] else _tall_layout
        footer = [trace.title, f"episode {trace.episode.instr_id}", label]
        if other:
            agents[OTHER_AGENT] = other
            lay_out = _comparing_layout
            footer = footer[1:]
        layout = lay_out(any(decision.hypothesis_moves for own, _ in agents.values() for decision in own.decisions))

        self._size = size
        # Drawing at twice the size and shrinking smooths every edge.
        self._oversampling = 2 if oversample and size[1] <= 1080 else 1
        scale = self._oversampling * min(size[0] / layout.size[0], size[1] / layout.size[1])
        pixels = round(layout.size[0] * scale), round(layout.size[1] * scale)
        self._backdrop = canvas = Canvas(Image.new("RGB", pixels, BACKGROUND), scale)
        self._agents = [
            AgentPanels(*agent, colour, boxes, house, source, canvas, device)
            for (colour, agent), boxes in zip(agents.items(), layout.agents, strict=True)
        ]
        trajectories = {colour: own.trajectory for colour, (own, _) in agents.items()}
        self._map = TopDownMap(layout.map, house, source, trace.episode.path, trajectories)
        self._map.draw_legend(canvas)

        box = layout.instruction
        canvas.rectangle(box, CARD)
        canvas.text(box.at(14, 18), "INSTRUCTION", 12, MUTED)
        canvas.paragraph(Box(*box.at(14, 32), box.width - 28, box.height - 38), trace.episode.instruction, 24)
        left = layout.agents[0].view.left
        canvas.fitted_text((left, 704), "  |  ".join(footer), layout.size[0] - 2 * left, 13, MUTED)

    def frames(self, fps: int) -> Iterator[Image.Image]:
        """Yields the frames of a video in which the camera glides."""
        yield from self._frames([list(agent.moments(fps)) for agent in self._agents])

    def stills(self) -> Iterator[Image.Image]:
        """Yields one frame for each decision, and one for the outcome."""
        groups = [groupby(agent.moments(1), lambda moment: (moment.decision, moment.ended)) for agent in self._agents]
        yield from self._frames([[next(moments) for _, moments in own] for own in groups])

    def _frames(self, timelines: Sequence[Sequence[Moment]]) -> Iterator[Image.Image]:
        """Yields a frame for each moment. An agent whose timeline is shorter holds its last moment."""
        canvas = self._backdrop.copy()
        drawn: list[Moment | None] = [None] * len(timelines)
        for index in range(max(map(len, timelines))):
            now = [timeline[min(index, len(timeline) - 1)] for timeline in timelines]
            if now != drawn:
                candidates = set()
                for agent, moment, before in zip(self._agents, now, drawn, strict=True):
                    candidates.update(agent.candidates(moment))
                    agent.draw(canvas, moment, before)
                self._map.draw(canvas, now, sorted(candidates))
                frame = canvas.image.reduce(self._oversampling)
                if frame.size != self._size:
                    frame = ImageOps.pad(frame, self._size, color=BACKGROUND)
                drawn = list(now)
            yield frame
