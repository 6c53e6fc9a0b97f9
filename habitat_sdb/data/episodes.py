"""Episodes: an instruction, a house, a start, the described path and, in some benchmarks, an object to find."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from habitat_sdb.data.houses import House

MAX_INSTRUCTION_BYTES = 32768
MAX_PATH_VIEWPOINTS = 1000

Direction = tuple[float, float]  # heading and elevation in the world's frame


class Target(msgspec.Struct, frozen=True, gc=False):
    """The object to find. REVERIE names it, and SOON outlines it as seen from each goal viewpoint."""

    viewpoints: tuple[int, ...]
    object_ids: tuple[str | None, ...]  # at each of them; SOON's are its pseudo-labels, where it has any
    outlines: tuple[tuple[Direction, ...], ...] = ()


class Episode(msgspec.Struct, frozen=True, gc=False):
    """One instruction, with the path that it describes."""

    instr_id: str
    scan: str
    instruction: str
    heading: float
    path: tuple[int, ...]  # indices of the house's viewpoints; on a test split, the start alone
    target: Target | None = None


class PredictedObject(NamedTuple):
    """The object that an agent names where it stops."""

    object_id: str | None = None
    direction: Direction | None = None
    size: tuple[float, float] | None = None  # its box's height and width, as fractions of the picture's


def is_inside(outline: Sequence[Direction], direction: Direction, unwrap: bool = True) -> bool:
    """Returns whether a direction lies strictly inside an outline. With `unwrap`, the outline may cross north."""
    x, y = (np.array(outline) - direction).T
    if unwrap:
        x = (x - x[0] + math.pi) % math.tau - math.pi + (x[0] + math.pi) % math.tau - math.pi
    next_x = np.roll(x, -1)
    next_y = np.roll(y, -1)
    side = x * next_y - y * next_x
    on_edge = ((side == 0) & (x * next_x + y * next_y <= 0)).any()
    return not on_edge and bool((((y > 0) != (next_y > 0)) & ((side > 0) == (next_y > y))).sum() % 2)


def is_grounded(target: Target, viewpoint: int, predicted_object: PredictedObject, unwrap: bool = True) -> bool:
    """Returns whether an agent that stops at this viewpoint has named, or pointed at, the target."""
    if not target.outlines:
        return predicted_object.object_id == target.object_ids[0]
    if predicted_object.direction is None or viewpoint not in target.viewpoints:
        return False
    return is_inside(target.outlines[target.viewpoints.index(viewpoint)], predicted_object.direction, unwrap)


def resample_goal(episode: Episode, house: House, rng: np.random.Generator, shortest: bool = False) -> Episode:
    """Returns the episode as training sees it: bound for any of its goal viewpoints and, in SOON, facing any way.

    With `shortest`, an episode that has no target object also takes the shortest route to its goal.
    """
    start = episode.path[0]
    goals = [episode.path[-1]]
    heading = episode.heading
    if episode.target:
        goals = [goal for goal in episode.target.viewpoints if house.distance_NN[start, goal] < math.inf] or goals
        heading = rng.uniform(0, math.tau) if episode.target.outlines else heading
    elif not shortest:
        return episode
    path = tuple(house.shortest_route(start, goals[rng.integers(len(goals))]))
    return msgspec.structs.replace(episode, path=path, heading=heading)


def spread_sample(episodes: Sequence[Episode], count: int | None) -> list[Episode]:
    """Returns at most `count` episodes, evenly spaced through the split."""
    count = min(count or len(episodes), len(episodes))
    return [episodes[index * len(episodes) // count] for index in range(count)]


def has_goals(episodes: Sequence[Episode]) -> bool:
    """Returns whether the episodes can be scored. Test splits hold their goals back."""
    return any(len(episode.path) > 1 for episode in episodes)
