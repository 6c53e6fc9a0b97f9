"""The table that says whether SDB is doing anything. Shapes: D steps, K hypotheses."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from habitat_sdb.data.houses import House
from habitat_sdb.drawing.trace import STOP_MOVE, EpisodeTrace, hypothesis_name
from habitat_sdb.envs.metrics import SUCCESS_RADIUS_M
from habitat_sdb.reports.page.agents import AgentResults
from habitat_sdb.reports.page.summaries import Row, Table

_NOTE = (
    "If the hypotheses rarely disagree, the choice among them cannot be what changes the scores. A move is good if it "
    "leads nearer to the goal, or is a stop where one succeeds. The best fixed hypothesis is picked with hindsight, on "
    "the steps that the agent really took."
)
_DISAGREE = "Steps at which they disagree on the move (%)"


def hypotheses_table(agents: Sequence[AgentResults], houses: Mapping[str, House]) -> Table | None:
    """Returns a column for each agent that weighs several hypotheses."""
    columns = [(agent.name, own) for agent in agents if (own := _figures(agent, houses))]
    if not columns:
        return None
    labels = dict.fromkeys(label for _, own in columns for label in own)
    rows = [Row([label, *(own.get(label, "") for _, own in columns)]) for label in labels]
    note = _NOTE
    if any(_DISAGREE not in own for _, own in columns):
        note += " The rows on moves need the confidence cue, and an evaluation by this version."
    return Table("sdb", "Is SDB doing anything?", note, ["", *(name for name, _ in columns)], rows)


def _figures(agent: AgentResults, houses: Mapping[str, House]) -> dict[str, str]:
    traces = [trace for trace in agent.traces.values() if len(trace.decisions[0].hypothesis_weights) > 1]
    steps = [step for trace in traces for step in trace.decisions]
    if not steps:
        return {}
    weight_DK = np.array([step.hypothesis_weights for step in steps])
    figures = {
        "Hypotheses": str(weight_DK.shape[1]),
        "Steps": f"{len(steps):,}",
        "Largest weight, median over steps": f"{np.median(weight_DK.max(1)):.3f}",
    }
    # The first cue is the cosine with the anchor, so the anchor's own is 1 unless that cue is off.
    alignments = [[cues[0] for cues in step.cues[1:]] for step in steps if step.cues and step.cues[0][0]]
    if alignments:
        figures["Cosine distance of a shift from the anchor, mean"] = f"{1 - np.mean(alignments):.4f}"
    tried = [step.hypothesis_moves for step in steps if step.hypothesis_moves]
    if not tried:
        return figures
    if len(tried) < len(steps):
        figures["Steps at which all were tried, which the rows below count"] = f"{len(tried):,}"
    figures[_DISAGREE] = _percent(sum(len(set(moves)) > 1 for moves in tried) / len(tried))
    overruled = sum(len(trace.overruled) for trace in traces)
    figures["Steps at which the move is not the anchor's (%)"] = _percent(overruled / len(tried))
    if agent.scores:
        good = np.array([row for trace in traces for row in _good_moves(trace, houses[trace.episode.scan])])
        share_made, *share_K = good.mean(0)
        figures["Good moves: those that SDB made (%)"] = _percent(share_made)
        figures["Good moves: always the anchor (%)"] = _percent(share_K[0])
        figures["Good moves: the best fixed hypothesis (%)"] = _percent(max(share_K))
        figures["Good moves: the best hypothesis at each step (%)"] = _percent(good[:, 1:].any(1).mean())
        figures["The best fixed hypothesis"] = hypothesis_name(int(np.argmax(share_K)))
    return figures


def _good_moves(trace: EpisodeTrace, house: House) -> Iterator[list[bool]]:
    """Yields for each step whether the agent's choice was a good move, and then whether each hypothesis's was."""
    episode = trace.episode
    goals = list(episode.target.viewpoints) if episode.target else [episode.path[-1]]
    to_goal_N = house.distance_NN[:, goals].min(1)
    # REVERIE alone has no radius: its goals are the viewpoints that see the object.
    needs_sight = episode.target and not episode.target.outlines
    arrived_N = to_goal_N == 0 if needs_sight else to_goal_N < SUCCESS_RADIUS_M
    for here, choice, step in zip(trace.viewpoints, trace.choices, trace.decisions, strict=True):
        if step.hypothesis_moves:
            moves = [choice, *step.hypothesis_moves]
            yield [arrived_N[here] if move == STOP_MOVE else to_goal_N[move] < to_goal_N[here] for move in moves]


def _percent(share: float) -> str:
    return f"{100 * share:.1f}"
