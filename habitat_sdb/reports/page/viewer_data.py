"""The episodes and the houses, in the form that the page's script reads."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from habitat_sdb.common.plugins import CUES
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.houses import House
from habitat_sdb.drawing.floor_plans import Floors
from habitat_sdb.drawing.trace import viewpoint_numbers
from habitat_sdb.reports.escaping import FORMULA_START, LATEX
from habitat_sdb.reports.page.agents import AgentResults, Comparison

_SCORES = ("sr", "ne", "spl", "rgs")


def featured_episode(comparison: Comparison) -> Episode:
    """Returns the episode to show first: all agents ran it, they disagree on it, and it is of middling length."""

    def interest(episode: Episode) -> tuple[int, int, float, int]:
        instr_id = episode.instr_id
        traces = [agent.traces[instr_id] for agent in comparison.agents if instr_id in agent.traces]
        verdicts = {agent.scores[instr_id]["sr"] for agent in comparison.agents if instr_id in agent.scores}
        oddness = sum(
            abs(len(trace.decisions) - 6) + len(trace.trajectory) - len(set(trace.trajectory)) for trace in traces
        )
        return len(traces), len(verdicts), max(verdicts, default=0), -oddness

    return max(comparison.episodes, key=interest)


def viewer_data(
    sets: Mapping[int, tuple[str, Comparison]],
    featured: Episode,
    houses: Mapping[str, House],
    labels: Mapping[str, str],
) -> dict[str, Any]:
    """`sets` holds each set of episodes with its name. Set 0 is the report's own, and opens at `featured`."""
    return {
        "sets": {
            number: {
                "name": name,
                "featured": (featured_episode(comparison) if number else featured).instr_id,
                "agents": [_agent(agent) for agent in comparison.agents],
                "episodes": [_episode(episode, comparison.agents) for episode in comparison.episodes],
            }
            for number, (name, comparison) in sets.items()
        },
        "houses": {scan: _house(house, labels.get(scan, "")) for scan, house in houses.items()},
        "escapes": {"latex": LATEX, "formula": FORMULA_START},
    }


def _agent(agent: AgentResults) -> dict[str, Any]:
    """A trace has a column for each built-in cue, even one that is off, and then the user's own."""
    wanted = agent.config.sdb.cues if agent.config else CUES.built_in
    cues = [name if name in wanted else None for name in dict.fromkeys([*CUES.built_in, *wanted])]
    return {"name": agent.name, "colour": agent.colour, "cues": cues}


def _house(house: House, label: str) -> dict[str, Any]:
    floors = Floors.of(house)
    return {
        "names": house.viewpoints,
        "numbers": viewpoint_numbers(house),
        "positions": house.position_N3.round(2).tolist(),
        "floors": floors.floor_N.tolist(),
        "floorNames": [floors.name(floor) for floor in range(len(floors.heights))],
        "neighbours": [np.flatnonzero(row).tolist() for row in house.joined_NN],
        "label": label,
    }


def _episode(episode: Episode, agents: Sequence[AgentResults]) -> dict[str, Any]:
    return {
        "id": episode.instr_id,
        "house": episode.scan,
        "text": episode.instruction,
        "heading": episode.heading,
        "path": episode.path,
        "object": episode.target.object_ids[0] if episode.target and episode.target.object_ids else None,
        "walks": [_walk(agent, episode.instr_id) for agent in agents],
    }


def _walk(agent: AgentResults, instr_id: str) -> dict[str, Any] | None:
    trace = agent.traces.get(instr_id)
    if not trace:
        return None
    scores = agent.scores.get(instr_id, {})
    walk = {
        "name": agent.names_by_house.get(trace.episode.scan),
        "steps": trace.decisions,
        "choices": trace.choices,
        "overruled": trace.overruled,
        "ending": trace.ending,
        "error": trace.error,
        "object": trace.predicted_object.object_id,
        "objectDirection": trace.predicted_object.direction,
        **{key: round(scores[key], 3) for key in _SCORES if key in scores},
    }
    return {key: value for key, value in walk.items() if value is not None}
