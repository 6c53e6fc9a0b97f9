"""An episode as a video shows it: a list of decisions, and the camera's pose in every frame."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from habitat_sdb.data.angles import VIEW_HEADINGS, direction_of, nearest_view, wrap
from habitat_sdb.data.episodes import Direction, Episode, PredictedObject
from habitat_sdb.data.houses import House
from habitat_sdb.policies.runtime.decisions import Decision

# In place of a viewpoint, as in Decision.hypothesis_moves.
STOP_MOVE = -1
ENDINGS = {"stop": "stop", "limit": "step limit", "error": "error"}

_MOST_DIGITS = 6
_PAUSE_S = 0.7
_ENDING_S = 2.0
_WALK_M_PER_S = 3.5
_TURN_RAD_PER_S = 2.8
GAZE_RAD = math.radians(-8)


class EpisodeTrace(NamedTuple):
    """What one agent decided at each step of an episode."""

    title: str
    episode: Episode
    decisions: list[Decision]
    predicted_object: PredictedObject = PredictedObject()
    error: str | None = None  # what a user's own agent raised, if it failed

    @property
    def trajectory(self) -> list[int]:
        return [
            self.episode.path[0],
            *(viewpoint for decision in self.decisions for viewpoint in decision.route),
        ]

    @property
    def viewpoints(self) -> list[int]:
        """Where the agent stood at each step."""
        viewpoints = [self.episode.path[0]]
        for decision in self.decisions[:-1]:
            viewpoints.append(decision.route[-1] if decision.route else viewpoints[-1])
        return viewpoints

    @property
    def choices(self) -> list[int]:
        """What the agent chose at each step: a viewpoint, or STOP.

        The last choice may not be what it did: the step limit overrules it, and an agent with a graph map then walks
        back to the viewpoint where it most wanted to stop.
        """
        choices = [decision.route[-1] if decision.route else STOP_MOVE for decision in self.decisions]
        last = self.decisions[-1]
        if last.stop_probability is not None:
            options = {STOP_MOVE: last.stop_probability, **last.probabilities}
            choices[-1] = max(options, key=options.__getitem__)
        return choices

    @property
    def ending(self) -> Literal["stop", "limit", "error"]:
        """Why the episode ended: the agent stopped, it reached the step limit, or it raised an error."""
        if self.error is not None:
            return "error"
        return "stop" if self.choices[-1] == STOP_MOVE else "limit"

    @property
    def overruled(self) -> list[int]:
        """The steps at which SDB made another move than its anchor, the unshifted hypothesis, would have."""
        moves = (decision.hypothesis_moves for decision in self.decisions)
        return [
            step for step, (own, choice) in enumerate(zip(moves, self.choices, strict=True)) if own and own[0] != choice
        ]

    def action(self, step: int, numbers: Sequence[str]) -> str:
        """Returns a few words for what the agent did at a step. `numbers` is from `viewpoint_numbers`."""
        route = self.decisions[step].route
        if step < len(self.decisions) - 1:
            return f"go to {numbers[route[-1]]}" if route else "stay"
        words = ENDINGS[self.ending]
        return f"{words}, ends at {numbers[route[-1]]}" if route else words


class Moment(NamedTuple):
    """The camera's pose in one frame."""

    decision: int
    reached: int  # the place in the trajectory of the last viewpoint reached
    position: tuple[float, ...]
    heading: float
    elevation: float
    ended: bool = False


def trace_of_trajectory(
    title: str, episode: Episode, trajectory: Sequence[int], predicted_object: PredictedObject
) -> EpisodeTrace:
    """Returns a trace with a decision for each hop, for a predictions file that holds nothing more."""
    return EpisodeTrace(
        title,
        episode,
        [*(Decision([viewpoint], {}) for viewpoint in trajectory[1:]), Decision([], {})],
        predicted_object,
    )


def viewpoint_numbers(house: House) -> list[str]:
    """Returns the number shown for each viewpoint: its name if the house's are all short numbers, or else its index."""
    if all(name.isdecimal() and len(name) <= _MOST_DIGITS for name in house.viewpoints):
        return list(house.viewpoints)
    return [str(index) for index in range(len(house))]


def hypothesis_name(slot: int) -> str:
    return f"shift {slot}" if slot else "anchor"


def moments(trace: EpisodeTrace, house: House, fps: int, last_look: Direction | None = None) -> Iterator[Moment]:
    """Yields each frame's pose.

    The agent pauses at each decision, then turns toward each hop and glides along it. At the end the camera turns
    to any `last_look`.
    """

    def eased(seconds: float) -> np.ndarray:
        share = np.linspace(0, 1, max(round(seconds * fps), 1) + 1)[1:]
        return share * share * (3 - 2 * share)

    start = house.position_N3[trace.episode.path[0]]
    heading = VIEW_HEADINGS[nearest_view(trace.episode.heading)]
    now = Moment(0, 0, tuple(start), float(heading), GAZE_RAD)
    for index, decision in enumerate(trace.decisions):
        now = now._replace(decision=index)
        yield from [now] * len(eased(_PAUSE_S))
        for viewpoint in decision.route:
            origin = now
            offset = house.position_N3[viewpoint] - now.position
            toward, climb = direction_of(offset)
            turn = float(wrap(toward - now.heading))
            tilt = float(climb) / 2 + GAZE_RAD - now.elevation
            for share in eased(max(abs(turn), abs(tilt)) / _TURN_RAD_PER_S):
                now = now._replace(heading=origin.heading + share * turn, elevation=origin.elevation + share * tilt)
                yield now
            for share in eased(0.3 + float(np.linalg.norm(offset)) / _WALK_M_PER_S):
                now = now._replace(position=tuple(origin.position + share * offset))
                yield now
            now = now._replace(reached=now.reached + 1)
    if last_look:
        origin = now
        turn = float(wrap(last_look[0] - now.heading))
        tilt = last_look[1] - now.elevation
        for share in eased(0.2 + max(abs(turn), abs(tilt)) / _TURN_RAD_PER_S):
            now = now._replace(heading=origin.heading + share * turn, elevation=origin.elevation + share * tilt)
            yield now
    yield from [now._replace(ended=True)] * len(eased(_ENDING_S))
