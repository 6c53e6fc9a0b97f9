"""Figures of training and of whole splits. Each function returns None where there is nothing to show."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from habitat_sdb.reports.page.agents import AgentResults, as_trained
from habitat_sdb.reports.page.glossary import scale_of, with_unit
from habitat_sdb.reports.page.plotting import Chart, Key, agent_keys, grid
from habitat_sdb.reports.plan_change import plan_change

_RING: dict[str, Any] = {"marker": "o", "markersize": 9, "fillstyle": "none", "linestyle": "none"}
_MOST_MARKED_POINTS = 30


def _unit(agent: AgentResults) -> str:
    return "round" if agent.logged("round") else "iteration"


def _points(rows: Sequence[dict[str, Any]], key: str, scale: float = 1) -> dict[int, float]:
    return {row["step"]: scale * row[key] for row in rows if row.get(key) is not None}


def _plot(panel: Any, agent: AgentResults, points: dict[int, float], title: str, unit: str) -> None:
    marker = "." if len(points) <= _MOST_MARKED_POINTS else ""
    panel.plot(list(points), list(points.values()), color=agent.colour, marker=marker)
    panel.set(title=title, xlabel=unit)
    panel.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


def learning_curves(agents: Sequence[AgentResults], split: str) -> Chart | None:
    """Plots validation scores and the imitation loss. Runs counted in rounds get a row of their own."""
    trained = as_trained(agents)
    if not trained:
        return None
    validated = [row["kind"] for agent in trained for row in agent.log if "spl" in row]
    split = split if split in validated or not validated else validated[-1]
    chosen_by = [agent.config.train.best_by for agent in trained if agent.config]
    keys = list(dict.fromkeys(["spl", "sr", *chosen_by, "ndtw"]))[:3] if validated else []
    units = list(dict.fromkeys(map(_unit, trained)))
    columns = len(keys) + 1
    # A validation says nothing of the same checkpoint under other settings.
    ringed = [a for a in agents if not a.is_changed and a.step in _points(a.logged(split), "spl")]

    def draw(width: float) -> Figure:
        legend = agent_keys(trained)
        if ringed:
            legend.append(Key("the checkpoint reported", Line2D([], [], color="black", **_RING)))
        figure, panels = grid(columns * len(units), columns, (3.6, 2.2), width, legend)
        for agent in trained:
            unit = _unit(agent)
            first = columns * units.index(unit)
            *score_panels, loss_panel = panels[first : first + columns]
            for panel, key in zip(score_panels, keys, strict=True):
                points = _points(agent.logged(split), key, scale_of(key))
                _plot(panel, agent, points, f"{with_unit(key)} on {split}", unit)
                for own in ringed:
                    if own.run_name == agent.run_name and own.step in points:
                        panel.plot(own.step, points[own.step], color=own.colour, clip_on=False, **_RING)
            losses = _points(agent.logged("round"), "loss") or _points(agent.logged("train"), "teacher_loss")
            _plot(loss_panel, agent, losses, "Imitation loss ↓", unit)
        for above, below in zip(panels, panels[columns:], strict=False):
            below.sharey(above)
            above.autoscale()
        return figure

    caption = (
        "Scores at each validation. The loss is the one that runs have in common, along the teacher's path: it leaves "
        "out the terms for sampled moves, rewards and SDB's regulariser."
    )
    if any(agent.is_changed for agent in agents):
        caption += " A curve is that of a run as it was trained, without the settings that were changed afterwards."
    return Chart("learning", "Learning", caption, draw)


def plan_changes(agents: Sequence[AgentResults], boilerplate: Sequence[str]) -> Chart | None:
    """Plots SPCR at each step, for the agents that have thoughts."""
    rates = {}
    for agent in agents:
        thoughts = ([d.thought for d in trace.decisions if d.thought is not None] for trace in agent.traces.values())
        by_step = plan_change(thoughts, boilerplate)["by_step"]
        if by_step:
            rates[agent] = dict(enumerate(by_step, 1))
    if not rates:
        return None

    def draw(width: float) -> Figure:
        figure, (panel,) = grid(1, 1, (4.8, 2.6), width, agent_keys(list(rates)))
        for agent, points in rates.items():
            _plot(panel, agent, points, "Step-wise planning change rate (SPCR)", "step")
        panel.set_ylim(-0.02, 1.02)
        return figure

    caption = "The share of words that change from a step's thought to the next one's. Lower means a steadier plan."
    return Chart("spcr", "How much the plan changes", caption, draw)


def client_bands(agents: Sequence[AgentResults]) -> Chart | None:
    """Plots the mean and the standard deviation over a federation's houses in each round."""
    federated = [agent for agent in as_trained(agents) if agent.logged("round") and agent.logged("val_seen")]
    if not federated:
        return None

    def draw(width: float) -> Figure:
        band = Key("± 1 SD over houses", Patch(color="black", alpha=0.15, linewidth=0))
        figure, panels = grid(2, 2, (3.8, 2.5), width, [*agent_keys(federated), band])
        for agent in federated:
            rows = agent.logged("val_seen")
            rounds = [row["step"] for row in rows]
            for panel, key, most in zip(panels, ("sr", "ne"), (100, np.inf), strict=True):
                mean = scale_of(key) * np.array([row["house_mean"][key] for row in rows])
                spread = scale_of(key) * np.array([row["house_spread"][key] for row in rows])
                title = f"{with_unit(key)} on val_seen, mean of houses"
                _plot(panel, agent, dict(zip(rounds, mean, strict=True)), title, "round")
                low, high = np.clip([mean - spread, mean + spread], 0, most)
                panel.fill_between(rounds, low, high, color=agent.colour, alpha=0.15, linewidth=0)
        panels[0].set_ylim(0, 100)
        panels[1].set_ylim(bottom=0)
        return figure

    caption = "Every house counts equally, and is served by its own model where it has one."
    return Chart("clients", "The clients' houses, round by round", caption, draw)
