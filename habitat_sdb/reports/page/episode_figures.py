"""Figures of one episode."""

import math
import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from PIL import Image, ImageChops

from habitat_sdb.data.angles import direction_of
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.houses import House
from habitat_sdb.reports.page.agents import Agent
from habitat_sdb.reports.page.charts import COLOURS, legend, panels

_STOREY_M = 2.0
_REFERENCE = "#16a34a"
_MOST_STEPS = 7


def storeys(house: House) -> np.ndarray:
    """Returns each viewpoint's floor, from 0. Floors are the commonest heights that lie a storey apart."""
    height_N = house.position_N3[:, 2]
    levels = list[float]()
    company_N = (np.abs(height_N[:, None] - height_N) < 0.25).sum(1)
    for height in height_N[np.argsort(-company_N, kind="stable")]:
        if all(abs(height - level) > _STOREY_M for level in levels):
            levels.append(height)
    return np.abs(height_N[:, None] - np.sort(levels)).argmin(1)


def routes(agents: Sequence[Agent], episode: Episode, house: House) -> Figure:
    """Plots the reference path and each agent's trajectory from above, a panel for each floor."""
    present = [agent for agent in agents if episode.instr_id in agent.traces]
    walks = [(list(episode.path), _REFERENCE, 7.0)]
    for number, (agent, colour) in enumerate(zip(agents, COLOURS, strict=False)):
        trace = agent.traces.get(episode.instr_id)
        if trace:
            walks.append((trace.trajectory, colour, max(3.6 - 1.6 * number, 1)))
    floor_N = storeys(house)
    place_N2 = house.position_N3[:, :2]
    floors = np.unique(floor_N[np.concatenate([walk for walk, *_ in walks])])
    figure, axes = panels(len(floors), 4.2)
    for panel, floor in zip(axes, floors, strict=True):
        here_N = floor_N == floor
        edges = np.argwhere(np.triu(house.joined_NN & here_N & here_N[:, None]))
        panel.add_collection(LineCollection(list(place_N2[edges]), colors="#d4d4d8", linewidths=0.8))
        panel.scatter(*place_N2[here_N].T, 8, "#a1a1aa")
        for walk, colour, width in walks:
            hops = np.array([walk[:-1], walk[1:]], int).T
            lines = LineCollection(
                place_N2[hops[here_N[hops].any(1)]], colors=colour, linewidths=width, capstyle="round"
            )
            panel.add_collection(lines).set_alpha(0.3 if colour == _REFERENCE else 1)
            panel.scatter(*place_N2[walk[-1:]][here_N[walk[-1:]]].T, 40 * width, colour, marker="*", zorder=3)
        panel.scatter(*place_N2[walks[0][0][:1]][here_N[walks[0][0][:1]]].T, 50, "black", zorder=4)
        panel.set(title=f"Floor {floor + 1} of {floor_N.max() + 1}", aspect="equal", xlabel="metres")
        panel.grid(False)
    legend(figure, agents, present)
    return figure


def views_and_thoughts(
    agents: Sequence[Agent], episode: Episode, house: House, strips: Mapping[int, Image.Image]
) -> Figure | None:
    """Plots a row of views for each agent. Each view faces the move that was chosen."""
    traces = [agent.traces[episode.instr_id] for agent in agents if episode.instr_id in agent.traces]
    if not strips:
        return None
    columns = min(max(len(trace.decisions) for trace in traces), _MOST_STEPS)
    figure = Figure((12, 0.6 + len(traces) * (12 / max(columns, 4) + 0.7)), layout="constrained")
    figure.suptitle(textwrap.fill(episode.instruction, 130, max_lines=3), fontsize=10)
    for row, trace in enumerate(traces):
        for step, (decision, (here, heading)) in enumerate(
            list(zip(trace.decisions, trace.poses(house), strict=True))[:columns]
        ):
            if decision.route:
                heading = float(direction_of(house.position_N3[decision.route[0]] - house.position_N3[here])[0])
            strip = strips[here]
            panel = figure.add_subplot(len(traces), columns, row * columns + step + 1)
            turned = ImageChops.offset(strip, -round(heading / math.tau * strip.width), 0)
            left = (strip.width - strip.height) // 2
            panel.imshow(turned.crop((left, 0, left + strip.height, strip.height)))
            panel.set(xticks=[], yticks=[], ylabel="" if step else trace.title)
            panel.set_title(f"step {step + 1}" if decision.route else f"step {step + 1}: stop", fontsize=9)
            panel.set_xlabel(textwrap.fill(decision.thought or "", 170 // max(columns, 4), max_lines=4), fontsize=7.5)
    return figure
