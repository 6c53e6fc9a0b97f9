"""Figures of one episode. `source` is None if its house has no pictures. Shapes: N viewpoints, R reference."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke

from habitat_sdb.data.angles import camera_axes, direction_of, wrap
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.houses import House
from habitat_sdb.drawing.floor_plans import Floors, lane
from habitat_sdb.drawing.last_look import last_look
from habitat_sdb.drawing.trace import ENDINGS, GAZE_RAD, EpisodeTrace
from habitat_sdb.reports.page.agents import AgentResults
from habitat_sdb.reports.page.pictures import draw_plan
from habitat_sdb.reports.page.plotting import Chart, Key, add_legend, agent_keys, shortened
from habitat_sdb.vision.cameras import focal_length
from habitat_sdb.vision.sources.base import CameraPose, Intrinsics, PictureSource

_GREEN = "#15803d"
_RED = "#c81e1e"
_GREY = "#62626b"
_REFERENCE: dict[str, Any] = {"color": "#22c55e", "linewidth": 9, "alpha": 0.65}
_OUTLINED = {"linestyle": "none", "markeredgecolor": "white", "zorder": 5}
_START: dict[str, Any] = {"marker": "s", "markersize": 9, "color": "black", **_OUTLINED}
_GOAL: dict[str, Any] = {"marker": "*", "color": _GREEN, **_OUTLINED}
_END: dict[str, Any] = {"marker": "o", "markersize": 9, **_OUTLINED}
_HALO = [withStroke(linewidth=4, foreground="white")]
_MAP_INCHES = 4.4
_MAP_PIXELS = 1100
_MAP_MARGIN_M = 2.5
_LANE_INCHES = 0.045
_MOST_VIEWS = 7
_STRAIGHT_DEG = 15
_VIEW = Intrinsics(800, 800, focal_length(800, 75))


class _View(NamedTuple):
    pose: CameraPose
    title: str
    thought: str | None
    moves: bool


def _outcome(agent: AgentResults, episode: Episode) -> str:
    """Returns a few words for how an agent's episode ended, which are empty on a test split."""
    scores = agent.scores.get(episode.instr_id)
    return f"{'success' if scores['sr'] else 'failure'}, {scores['ne']:.1f} m from the goal" if scores else ""


def _add_instruction(figure: Figure, episode: Episode) -> None:
    """Writes the instruction over the panels, and makes the figure taller by as much."""
    width, height = figure.get_size_inches()
    lines = textwrap.wrap(f"“{episode.instruction.strip()}”", int(12.5 * width), max_lines=8)
    figure.suptitle("\n".join(lines), fontsize=10)
    figure.set_figheight(height + 0.18 * len(lines))


def routes(
    agents: Sequence[AgentResults], episode: Episode, house: House, source: PictureSource | None, label: str
) -> Chart:
    """Plots the reference path and each agent's trajectory from above, with a panel for each floor."""
    walks = {agent: agent.traces[episode.instr_id].trajectory for agent in agents if episode.instr_id in agent.traces}
    floors = Floors.of(house)
    passed = np.concatenate([episode.path, *walks.values()])
    shown = np.unique(floors.floor_N[passed]).tolist()
    place_N2 = house.position_N3[:, :2]
    # Neither side is under half the other, so that a straight route does not give a sliver.
    extent_2 = np.ptp(place_N2[passed], axis=0) + 2 * _MAP_MARGIN_M
    extent_2 = extent_2.clip(0.6 * extent_2.max())
    low_2 = (place_N2[passed].min(0) + place_N2[passed].max(0) - extent_2) / 2
    high_2 = low_2 + extent_2
    plans = {}
    if source and source.has_geometry:
        detail = _MAP_PIXELS / extent_2.max()
        plans = {floor: draw_plan(source, house, floors.heights[floor], low_2, high_2, detail) for floor in shown}

    def draw(width: float) -> Figure:
        columns = min(len(shown), 3)
        rows = -(-len(shown) // columns)
        inches_per_metre = min(_MAP_INCHES / extent_2[1], width / columns / extent_2[0], 6 / extent_2[0])
        size_2 = extent_2 * inches_per_metre
        figure = Figure((max(columns * size_2[0], 4.2), rows * (size_2[1] + 0.5)), layout="constrained")
        for number, floor in enumerate(shown):
            panel = figure.add_subplot(rows, columns, number + 1)
            if floor in plans:
                panel.imshow(plans[floor].picture, extent=plans[floor][1:])
            here_N = floors.floor_N == floor
            _draw_floor(panel, house, here_N, episode.path)
            for index, (agent, trajectory) in enumerate(walks.items()):
                offset_m = (index + 0.5) * _LANE_INCHES / inches_per_metre if len(walks) > 1 else 0
                _draw_walk(panel, place_N2[trajectory], here_N[trajectory], agent.colour, offset_m)
            _draw_scale(panel, low_2, extent_2)
            panel.set(xlim=(low_2[0], high_2[0]), ylim=(low_2[1], high_2[1]), xticks=[], yticks=[], aspect="equal")
            panel.set_title(floors.name(floor))
            panel.spines[:].set(visible=True, color="#d4d4d8")
            panel.set_xlabel(
                "" if number else f"Episode {episode.instr_id}; {label}".rstrip("; "),
                color=_GREY,
                fontsize=7,
                loc="left",
            )
        _add_instruction(figure, episode)
        add_legend(figure, _route_keys(list(walks), episode, len(shown) > 1))
        return figure

    caption = "Each run keeps to the right of its way, so that shared stretches and returns show."
    return Chart(
        "routes", f"Episode {episode.instr_id} from above", caption if len(walks) > 1 else "", draw, reflows=False
    )


def _route_keys(agents: Sequence[AgentResults], episode: Episode, several_floors: bool) -> list[Key]:
    keys = [
        key._replace(ending=f": {_outcome(agent, episode)}".rstrip(": "))
        for agent, key in zip(agents, agent_keys(agents), strict=True)
    ]
    if len(episode.path) > 1:
        keys += [
            Key("reference path", Line2D([], [], **_REFERENCE)),
            Key("goal", Line2D([], [], markersize=14, **_GOAL)),
        ]
    keys += [Key("start", Line2D([], [], **_START)), Key("where a run ended", Line2D([], [], color=_GREY, **_END))]
    if several_floors:
        keys.append(Key("on another floor", Line2D([], [], color=_GREY, linestyle=":")))
    return keys


def _draw_floor(panel: Any, house: House, here_N: np.ndarray, reference: Sequence[int]) -> None:
    """Draws a floor's graph, and what lies there of the start, the reference path and the goal."""
    place_N2 = house.position_N3[:, :2]
    edges = np.argwhere(np.triu(house.joined_NN & here_N & here_N[:, None]))
    panel.add_collection(LineCollection(list(place_N2[edges]), colors="#18181b", alpha=0.2, linewidths=0.6))
    panel.scatter(*place_N2[here_N].T, 7, "#52525b", linewidths=0)
    if len(reference) > 1:
        near_R = np.convolve(here_N[list(reference)], [1, 1, 1])[1:-1] > 0
        points = np.where(near_R[:, None], place_N2[list(reference)], np.nan)
        panel.plot(*points.T, solid_capstyle="round", **_REFERENCE)
        if here_N[reference[-1]]:
            panel.plot(*place_N2[reference[-1]], markersize=24, **_GOAL)
    if here_N[reference[0]]:
        panel.plot(*place_N2[reference[0]], **_START)


def _draw_walk(panel: Any, points: np.ndarray, on_floor: np.ndarray, colour: str, offset_m: float) -> None:
    """Draws a trajectory `offset_m` to the right of its way, and dotted where it is on another floor."""
    line = lane(points, offset_m)
    solid = (on_floor[:-1] | on_floor[1:]).repeat(2)
    panel.plot(*line.T, color=colour, linewidth=1.2, linestyle=":")
    panel.plot(*np.where(solid[:, None], line, np.nan).T, color=colour, linewidth=2.5, path_effects=_HALO)
    if on_floor[-1]:
        panel.plot(*(line if len(line) else points)[-1], color=colour, **_END)


def _draw_scale(panel: Any, low_2: np.ndarray, extent_2: np.ndarray) -> None:
    metres = 2 if extent_2[0] < 20 else 5
    x, y = low_2 + 0.04 * extent_2.max()
    panel.plot([x, x + metres], [y, y], color="black", linewidth=2, path_effects=_HALO)
    panel.text(x + metres / 2, y + 0.015 * extent_2.max(), f"{metres} m", ha="center", path_effects=_HALO)


def steps(
    agents: Sequence[AgentResults],
    episode: Episode,
    house: House,
    source: PictureSource | None,
    label: str,
    device: torch.device,
) -> Chart | None:
    """Plots a row of views for each agent, with any thoughts under them. Returns None without pictures."""
    if not source:
        return None
    traces = {agent: agent.traces[episode.instr_id] for agent in agents if episode.instr_id in agent.traces}
    columns = min(max(4, *(len(trace.decisions) for trace in traces.values())), _MOST_VIEWS)

    def draw(width: float) -> Figure:
        side = width / columns
        heights = [side + (1.2 if any(d.thought for d in trace.decisions) else 0.65) for trace in traces.values()]
        figure = Figure((width, sum(heights) + 0.25), layout="constrained")
        bands = figure.subfigures(len(traces), squeeze=False, height_ratios=heights).flat
        for band, (agent, trace) in zip(bands, traces.items(), strict=True):
            band.suptitle(shortened(agent.name, 60), x=0.005, ha="left", color=agent.colour, fontsize=13)
            if agent.scores:
                colour = _GREEN if agent.scores[episode.instr_id]["sr"] else _RED
                band.text(0.995, 0.98, _outcome(agent, episode), ha="right", va="top", color=colour, fontsize=10)
            # A long walk shows its first steps and its last.
            *moves, end = _views(trace, house, source, device)
            shown = [*moves[: columns - 1], end]
            for column, panel in enumerate(band.subplots(1, columns)):
                panel.set(xticks=[], yticks=[], frame_on=False, anchor="N")
                if column < len(shown):
                    _draw_view(panel, shown[column], source, agent.colour, int(17 * side))
        figure.supxlabel(f"Episode {episode.instr_id}; {label}", color=_GREY, fontsize=7)
        _add_instruction(figure, episode)
        return figure

    caption = (
        "Each view faces the move that was made, after the turn named over it. The last view is from "
        f"where the run ended. A walk of more than {_MOST_VIEWS} steps shows its first {_MOST_VIEWS - 1} and its last."
    )
    return Chart("steps", f"Episode {episode.instr_id}, step by step", caption, draw, reflows=False)


def _views(trace: EpisodeTrace, house: House, source: PictureSource, device: torch.device) -> list[_View]:
    """Returns a view toward each step's move, and last the view in which the episode ended."""
    trajectory = trace.trajectory
    headings = [trace.episode.heading, *direction_of(np.diff(house.position_N3[trajectory], axis=0))[0].tolist()]
    views = []
    hop = 0
    for number, decision in enumerate(trace.decisions[:-1], 1):
        toward = headings[hop + 1] if decision.route else headings[hop]
        way = _turn(toward - headings[hop]) if decision.route else "stay"
        pose = CameraPose(house, trajectory[hop], rotation_33=camera_axes(toward, GAZE_RAD))
        views.append(_View(pose, f"{number}: {way}", decision.thought, bool(decision.route)))
        hop += len(decision.route)
    direction = last_look(trace, house, source, device) or (headings[-1], GAZE_RAD)
    pose = CameraPose(house, trajectory[-1], rotation_33=camera_axes(*direction))
    title = f"{len(trace.decisions)}: {ENDINGS[trace.ending]}"
    return [*views, _View(pose, title, trace.decisions[-1].thought, False)]


def _turn(angle: float) -> str:
    degrees = round(math.degrees(wrap(angle)))
    if abs(degrees) < _STRAIGHT_DEG:
        return "ahead"
    return f"{abs(degrees)}° {'right' if degrees > 0 else 'left'}"


def _draw_view(panel: Any, view: _View, source: PictureSource, colour: str, letters: int) -> None:
    panel.imshow(source.picture(view.pose, _VIEW).reduce(2))
    panel.set_title(view.title, fontsize=9, pad=3)
    thought = textwrap.fill(view.thought or "", letters, max_lines=5, placeholder=" …")
    panel.text(0, -0.04, thought, transform=panel.transAxes, va="top", fontsize=7, in_layout=False)
    if view.moves:
        arrow = {"boxstyle": "rarrow", "facecolor": colour, "edgecolor": "white"}
        panel.text(0.5, 0.17, "    ", transform=panel.transAxes, ha="center", va="center", rotation=90, bbox=arrow)
