"""Prediction files: the R2R leaderboard's form, and DUET's nested one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from habitat_sdb.common.errors import UserError, name_a_few
from habitat_sdb.common.files import read_json, write_json
from habitat_sdb.data.angles import VIEW_ELEVATIONS, VIEW_HEADINGS, direction_of, nearest_view
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.houses import House

MAX_TRAJECTORY_STEPS = 10_000

# The viewpoints that an agent passed, as indices into its house, by episode id.
Trails = Mapping[str, Sequence[int]]


class Prediction(msgspec.Struct):
    instr_id: str
    trajectory: list[list[Any] | str]

    def viewpoints(self) -> list[str]:
        """A step is [viewpoint, heading, elevation], the viewpoints of one move, or a bare viewpoint."""
        steps = [[step] if isinstance(step, str) else step for step in self.trajectory]
        return [item for step in steps for item in step if not isinstance(item, int | float)]


def read_trails(file: Path, episodes: Sequence[Episode], data: DataFolder, partial: bool = False) -> Trails:
    by_id = {episode.instr_id: episode for episode in episodes}
    predictions = read_json(file, list[Prediction])
    if unknown := [p.instr_id for p in predictions if p.instr_id not in by_id]:
        raise UserError(f"{file} has episodes that are not in this split: {name_a_few(unknown)}. Check --split.")
    trails = {}
    for prediction in predictions:
        episode = by_id[prediction.instr_id]
        try:
            if episode.instr_id in trails:
                raise ValueError("appears twice")
            trails[episode.instr_id] = _checked_trail(prediction, episode, data.house(episode.scan))
        except ValueError as error:
            raise UserError(f"{file}: episode {episode.instr_id} {error}.") from error
    if not trails:
        raise UserError(f"{file} holds no predictions.")
    if not partial and (missing := [instr_id for instr_id in by_id if instr_id not in trails]):
        raise UserError(
            f"{file} misses {len(missing):,} of {len(by_id):,} episodes ({name_a_few(missing)}). "
            "Pass --partial to score the rest."
        )
    return trails


def _checked_trail(prediction: Prediction, episode: Episode, house: House) -> list[int]:
    viewpoints = prediction.viewpoints()
    if len(viewpoints) > MAX_TRAJECTORY_STEPS:
        raise ValueError(f"has more than the limit of {MAX_TRAJECTORY_STEPS:,} steps")
    trail = house.walk([str(viewpoint) for viewpoint in viewpoints])
    if trail[:1] != [episode.path[0]]:
        raise ValueError(f"does not begin at its start, {house.viewpoints[episode.path[0]]}")
    return trail


def views_along(house: House, episode: Episode, trail: Sequence[int]) -> np.ndarray:
    """The view that the agent faces at each viewpoint of its trail."""
    arrivals = nearest_view(*direction_of(np.diff(house.position_N3[list(trail)], axis=0)))
    return np.append(nearest_view(episode.heading), arrivals)


def write_trails(file: Path, trails: Trails, episodes: Sequence[Episode], data: DataFolder) -> None:
    predictions = []
    for episode in episodes:
        house, trail = data.house(episode.scan), trails[episode.instr_id]
        steps: list[list[Any] | str] = [
            [house.viewpoints[index], float(VIEW_HEADINGS[view]), float(VIEW_ELEVATIONS[view])]
            for index, view in zip(trail, views_along(house, episode, trail), strict=True)
        ]
        predictions.append(Prediction(episode.instr_id, steps))
    write_json(file, predictions)
