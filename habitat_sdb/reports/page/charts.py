"""Figures of training and of whole splits. Each is None where the agents have nothing to show in it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.sparse.csgraph import connected_components

from habitat_sdb.common.errors import UserError
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.generated.stand_ins import room_types
from habitat_sdb.reports.page.agents import Agent
from habitat_sdb.reports.plan_change import plan_change
from habitat_sdb.reports.tables import heading

COLOURS = ("#2563eb", "#dc2626", "#d97706", "#7c3aed", "#0891b2", "#be185d", "#4d7c0f", "#57534e")


def panels(count: int, height: float = 3.0, columns: int = 3) -> tuple[Figure, list]:
    """Returns a figure and a grid of `count` axes."""
    rows = math.ceil(count / columns)
    columns = min(count, columns)
    figure = Figure((min(4.2 * columns, 12), height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(count)]


def legend(figure: Figure, agents: Sequence[Agent], shown: Sequence[Agent]) -> None:
    """Adds a legend of the shown agents. Labels are given outright, as Matplotlib hides any that begins with _."""
    from matplotlib.lines import Line2D

    pairs = [
        (Line2D([], [], color=c), a.name) for a, c in zip(agents, COLOURS, strict=False) if any(a is s for s in shown)
    ]
    figure.legend(*zip(*pairs, strict=True), loc="outside upper center", ncols=4, frameon=False)


def learning_curves(agents: Sequence[Agent], split: str) -> Figure | None:
    """Plots the training loss and the validation scores of each agent that has a log."""
    trained = [agent for agent in agents if agent.log]
    if not trained:
        return None
    shown = split if any(agent.logged(split) for agent in agents) else "val_seen"
    figure, axes = panels(5, 2.6)
    for agent, colour in zip(agents, COLOURS, strict=False):
        for panel, key in zip(axes, ("loss", "sr", "osr", "ndtw", "cls"), strict=True):
            rows = agent.logged("train") + agent.logged("round") if key == "loss" else agent.logged(shown)
            points = [
                (row["step"], row[key] * (1 if key == "loss" else 100)) for row in rows if row.get(key) is not None
            ]
            panel.plot(*zip(*points, strict=True), color=colour, marker="." if len(points) < 40 else "")
            panel.set(
                title="Training loss" if key == "loss" else f"{heading(key)} on {shown} (%)",
                xlabel="iteration or round",
            )
            panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    legend(figure, agents, trained)
    return figure


def plan_changes(agents: Sequence[Agent], boilerplate: Sequence[str]) -> Figure | None:
    """Plots SPCR at each step, for the agents that have thoughts."""
    figure, (panel,) = panels(1)
    thinking = []
    for agent, colour in zip(agents, COLOURS, strict=False):
        thoughts = ([d.thought for d in trace.decisions if d.thought is not None] for trace in agent.traces.values())
        by_step = plan_change(thoughts, boilerplate)["by_step"]
        if by_step:
            panel.plot(range(1, len(by_step) + 1), by_step, color=colour, marker="o")
            thinking.append(agent)
    if not thinking:
        return None
    panel.set(xlabel="step", ylabel="SPCR", ylim=(-0.02, 1.02))
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(figure, agents, thinking)
    return figure


def client_bands(agents: Sequence[Agent]) -> Figure | None:
    """Plots the mean and the standard deviation over a federation's clients in each round."""
    federated = [agent for agent in agents if agent.logged("round") and agent.logged("val_seen")]
    if not federated:
        return None
    figure, axes = panels(2)
    for agent, colour in zip(agents, COLOURS, strict=False):
        rows = agent.logged("val_seen") if agent.logged("round") else []
        for panel, key, scale in zip(axes, ("sr", "ne"), (100, 1), strict=True):
            mean, spread = (
                scale * np.array([row[part][key] for row in rows]) for part in ("house_mean", "house_spread")
            )
            rounds = [row["step"] for row in rows]
            panel.plot(rounds, mean, color=colour, marker=".")
            panel.fill_between(rounds, mean - spread, mean + spread, color=colour, alpha=0.15, linewidth=0)
            panel.set(title=f"{heading(key)} on val_seen ({'%' if scale > 1 else 'm'})", xlabel="round")
            panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(figure, agents, federated)
    return figure


def personalised_layers(agents: Sequence[Agent]) -> Figure | None:
    """Plots how often each client chose to fuse each group of layers."""
    maps = {}
    for agent in agents:
        visits = defaultdict(list)
        for client in (client for row in agent.logged("round") for client in row["clients"] if client.get("alpha")):
            visits[client["house"]].append({group: group in client["fused"] for group in client["alpha"]})
        if visits:
            groups = list(next(iter(visits.values()))[0])
            shares = [
                [np.mean([visit[group] for visit in visits[house]]) for house in sorted(visits)] for group in groups
            ]
            maps[agent.name] = np.array(shares), groups, sorted(visits)
    return _heat_maps(maps, "share of visits") if maps else None


def heterogeneity(episodes: Sequence[Episode], data: DataFolder) -> Figure:
    """Plots how the houses differ in size and in their episodes."""
    by_house = defaultdict(list)
    for episode in episodes:
        by_house[episode.scan].append(episode)
    houses = [data.house(scan) for scan in sorted(by_house)]
    lengths = [[h.routes[0][e.path[:-1], e.path[1:]].sum() for e in by_house[h.scan]] for h in houses]
    rows = {
        "mean instruction length": [np.mean([len(e.instruction.split()) for e in by_house[h.scan]]) for h in houses],
        "variance of path length": [np.var(own) for own in lengths],
        "viewpoints": [len(house) for house in houses],
    }
    with suppress(UserError):
        types = room_types(data)
        rows["rooms"] = []
        for house in houses:
            # Labels give only types, so a room is a connected set of viewpoints of one type.
            kind_N = np.array([types.get(house.scan, {}).get(viewpoint, "") for viewpoint in house.viewpoints])
            rows["rooms"].append(connected_components(house.joined_NN & (kind_N[:, None] == kind_N))[0])
    values = np.array(list(rows.values()), float)
    scaled = (values - values.min(1, keepdims=True)) / np.ptp(values, axis=1, keepdims=True).clip(1e-9)
    return _heat_maps({"": (scaled, list(rows), [house.scan for house in houses])}, "lowest to highest")


def _heat_maps(maps: dict[str, tuple[np.ndarray, list[str], list[str]]], scale: str) -> Figure:
    figure, axes = panels(len(maps), 2.8, columns=1)
    figure.set_figwidth(12)
    for panel, (title, (values, rows, houses)) in zip(axes, maps.items(), strict=True):
        figure.colorbar(
            panel.imshow(values, vmin=0, vmax=1, aspect="auto", interpolation="none"), label=scale, pad=0.01
        )
        panel.set_yticks(range(len(rows)), [row.replace("_", " ") for row in rows])
        every = -(-len(houses) // 90)
        panel.set_xticks(range(0, len(houses), every), houses[::every], rotation=90, fontsize=7)
        panel.set_title(title)
        panel.grid(False)
    return figure
