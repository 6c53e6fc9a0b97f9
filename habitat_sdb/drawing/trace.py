"""An episode as a video shows it: a list of decisions, and the camera's pose in every frame."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from habitat_sdb.data.angles import VIEW_HEADINGS, direction_of, nearest_view, wrap
from habitat_sdb.data.episodes import Episode, PredictedObject
from habitat_sdb.data.houses import House
from habitat_sdb.data.predictions import views_along
from habitat_sdb.policies.runtime.decisions import Decision

_PAUSE_S = 0.7
_ENDING_S = 2.0
_WALK_M_PER_S = 3.5
_TURN_RAD_PER_S = 2.8
_GAZE_RAD = math.radians(-8)


class EpisodeTrace(NamedTuple):
    """What one agent decided at each step of an episode."""

    title: str
    episode: Episode
    decisions: list[Decision]
    predicted_object: PredictedObject = PredictedObject()

    @property
    def trajectory(self) -> list[int]:
        return [
            self.episode.path[0],
            *(viewpoint for decision in self.decisions for viewpoint in decision.route),
        ]

    def poses(self, house: House) -> list[tuple[int, float]]:
        """Returns the viewpoint and the heading at each decision."""
        trajectory = self.trajectory
        hops = np.cumsum([0, *(len(decision.route) for decision in self.decisions[:-1])])
        views = views_along(house, self.episode, trajectory)
        return [(trajectory[hop], float(VIEW_HEADINGS[views[hop]])) for hop in hops]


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


def moments(trace: EpisodeTrace, house: House, fps: int) -> Iterator[Moment]:
    """Yields each frame's pose. The agent pauses at each decision, then turns toward each hop and glides along it."""

    def eased(seconds: float) -> np.ndarray:
        share = np.linspace(0, 1, max(round(seconds * fps), 1) + 1)[1:]
        return share * share * (3 - 2 * share)

    start = house.position_N3[trace.episode.path[0]]
    heading = VIEW_HEADINGS[nearest_view(trace.episode.heading)]
    now = Moment(0, 0, tuple(start), float(heading), _GAZE_RAD)
    for index, decision in enumerate(trace.decisions):
        now = now._replace(decision=index)
        yield from [now] * len(eased(_PAUSE_S))
        for viewpoint in decision.route:
            origin = now
            offset = house.position_N3[viewpoint] - now.position
            toward, climb = direction_of(offset)
            turn = float(wrap(toward - now.heading))
            tilt = float(climb) / 2 + _GAZE_RAD - now.elevation
            for share in eased(max(abs(turn), abs(tilt)) / _TURN_RAD_PER_S):
                now = now._replace(heading=origin.heading + share * turn, elevation=origin.elevation + share * tilt)
                yield now
            for share in eased(0.3 + float(np.linalg.norm(offset)) / _WALK_M_PER_S):
                now = now._replace(position=tuple(origin.position + share * offset))
                yield now
            now = now._replace(reached=now.reached + 1)
    if trace.predicted_object.direction:
        origin = now
        direction = trace.predicted_object.direction
        turn = float(wrap(direction[0] - now.heading))
        tilt = direction[1] - now.elevation
        for share in eased(0.2 + max(abs(turn), abs(tilt)) / _TURN_RAD_PER_S):
            now = now._replace(heading=origin.heading + share * turn, elevation=origin.elevation + share * tilt)
            yield now
    yield from [now._replace(ended=True)] * len(eased(_ENDING_S))
