"""A video's panel of moves: what each of SDB's hypotheses would do or, without SDB, the likeliest options."""

from typing import NamedTuple

from habitat_sdb.drawing.trace import STOP_MOVE, EpisodeTrace, hypothesis_name
from habitat_sdb.policies.runtime.decisions import Decision

_MOST_CARDS = 4
_OPTION_CARDS = 3


class MoveCard(NamedTuple):
    """One move that the agent weighed."""

    move: int  # a viewpoint, or STOP
    caption: str
    chosen: bool


class MovePanel(NamedTuple):
    """The panel's content at one step."""

    heading: str
    verdict: str
    notable: bool  # whether the verdict is drawn in the agent's colour
    cards: list[MoveCard]


def move_panel(trace: EpisodeTrace, step: int) -> MovePanel:
    decision = trace.decisions[step]
    moves = decision.hypothesis_moves
    if not moves:
        return MovePanel("LIKELIEST MOVES", "", False, _option_cards(decision, trace.choices[step]))
    slots = _shown_slots(decision)
    cards = [
        MoveCard(
            moves[slot],
            f"{hypothesis_name(slot)}, weight {decision.hypothesis_weights[slot]:.2f}",
            slot == decision.chosen_hypothesis,
        )
        for slot in slots
    ]
    heading = "SDB'S HYPOTHESES" if len(slots) == len(moves) else f"{len(slots)} OF SDB'S {len(moves)} HYPOTHESES"
    if step in trace.overruled:
        return MovePanel(heading, "they change the move", True, cards)
    return MovePanel(heading, "they agree" if len(set(moves)) == 1 else "they disagree", False, cards)


def _shown_slots(decision: Decision) -> list[int]:
    """Returns the slots that fit: first the anchor and the chosen one, then one for each other move, then the rest."""
    moves = decision.hypothesis_moves
    ranked = [0, decision.chosen_hypothesis or 0, *map(moves.index, moves), *range(len(moves))]
    return sorted(list(dict.fromkeys(ranked))[:_MOST_CARDS])


def _option_cards(decision: Decision, choice: int) -> list[MoveCard]:
    if decision.stop_probability is None:
        return []
    options = {STOP_MOVE: decision.stop_probability, **decision.probabilities}
    likeliest = sorted(options, key=lambda move: -options[move])[:_OPTION_CARDS]
    return [MoveCard(move, f"{options[move]:.0%}", move == choice) for move in likeliest]
