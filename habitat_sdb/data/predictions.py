"""Prediction files: each leaderboard's form, and DUET's nested one."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from habitat_sdb.common.errors import UserError, name_a_few
from habitat_sdb.common.files import read_records, write_json, write_json_lines
from habitat_sdb.configs.datasets import layout_of
from habitat_sdb.data.angles import VIEW_ELEVATIONS, VIEW_HEADINGS, direction_of, nearest_view
from habitat_sdb.data.episodes import Episode, PredictedObject
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.houses import House

MAX_TRAJECTORY_STEPS = 10_000

# The viewpoints that an agent passed, as indices into its house, by episode id.
Trajectories = Mapping[str, Sequence[int]]
# A step is [viewpoint, heading, elevation], the viewpoints of one move, or a bare viewpoint.
_Steps = list[list[Any] | str]


class Predictions(NamedTuple):
    trajectories: Trajectories
    predicted_objects: Mapping[str, PredictedObject] = {}


class _SoonTrajectory(msgspec.Struct):
    """Its angles run from 0 to 1."""

    path: _Steps
    obj_heading: tuple[float | None]
    obj_elevation: tuple[float | None]


class Prediction(msgspec.Struct):
    instr_id: int | str | None = None
    trajectory: _Steps | _SoonTrajectory | None = None
    instruction_id: int | str | None = None
    path: _Steps | None = None
    predObjId: int | str | None = None
    pred_objid: int | str | None = None

    def __post_init__(self) -> None:
        if (self.instr_id is None or self.trajectory is None) and (self.instruction_id is None or self.path is None):
            raise ValueError("a prediction needs `instr_id` and `trajectory`, or RxR's `instruction_id` and `path`")

    @property
    def episode_id(self) -> str:
        return str(self.instruction_id if self.instr_id is None else self.instr_id)

    def viewpoints(self) -> list[str]:
        given = self.trajectory.path if isinstance(self.trajectory, _SoonTrajectory) else self.trajectory or self.path
        steps = [[step] if isinstance(step, str) else step for step in given or []]
        return [item for step in steps for item in step if not isinstance(item, int | float)]

    def predicted_object(self) -> PredictedObject:
        if isinstance(self.trajectory, _SoonTrajectory):
            (x,) = self.trajectory.obj_heading
            (y,) = self.trajectory.obj_elevation
            return (
                PredictedObject()
                if x is None or y is None
                else PredictedObject(direction=(x * math.tau, y * math.tau - math.pi))
            )
        named = self.pred_objid if self.predObjId is None else self.predObjId
        return PredictedObject(None if named is None else str(named))


def read_predictions(file: Path, episodes: Sequence[Episode], data: DataFolder, partial: bool = False) -> Predictions:
    by_id = {episode.instr_id: episode for episode in episodes}
    predictions = read_records(file, Prediction)
    if unknown := [p.episode_id for p in predictions if p.episode_id not in by_id]:
        raise UserError(f"{file} has episodes that are not in this split: {name_a_few(unknown)}. Check --split.")
    trajectories = {}
    for prediction in predictions:
        episode = by_id[prediction.episode_id]
        try:
            if episode.instr_id in trajectories:
                raise ValueError("appears twice")
            trajectories[episode.instr_id] = _checked_trajectory(prediction, episode, data.house(episode.scan))
        except ValueError as error:
            raise UserError(f"{file}: episode {episode.instr_id} {error}.") from error
    if not trajectories:
        raise UserError(f"{file} holds no predictions.")
    if not partial and (missing := [instr_id for instr_id in by_id if instr_id not in trajectories]):
        raise UserError(
            f"{file} misses {len(missing):,} of {len(by_id):,} episodes ({name_a_few(missing)}). "
            "Pass --partial to score the rest."
        )
    return Predictions(
        trajectories, {prediction.episode_id: prediction.predicted_object() for prediction in predictions}
    )


def _checked_trajectory(prediction: Prediction, episode: Episode, house: House) -> list[int]:
    viewpoints = prediction.viewpoints()
    if len(viewpoints) > MAX_TRAJECTORY_STEPS:
        raise ValueError(f"has more than the limit of {MAX_TRAJECTORY_STEPS:,} steps")
    trajectory = house.walk([str(viewpoint) for viewpoint in viewpoints])
    if trajectory[:1] != [episode.path[0]]:
        raise ValueError(f"does not begin at its start, {house.viewpoints[episode.path[0]]}")
    return trajectory


def views_along(house: House, episode: Episode, trajectory: Sequence[int]) -> np.ndarray:
    """The view that the agent faces at each viewpoint of its trail."""
    arrivals = nearest_view(*direction_of(np.diff(house.position_N3[list(trajectory)], axis=0)))
    return np.append(nearest_view(episode.heading), arrivals)


def _entry(
    layout: str, episode: Episode, house: House, trajectory: Sequence[int], predicted_object: PredictedObject
) -> dict[str, Any]:
    names = [house.viewpoints[index] for index in trajectory]
    if layout == "rxr":
        return {"instruction_id": int(episode.instr_id), "path": names}
    if layout == "soon":
        # Its scorer needs numbers, and nothing lies half a turn below the horizon.
        heading, elevation = predicted_object.direction or (0, -math.pi)
        angles = {"obj_heading": [heading % math.tau / math.tau], "obj_elevation": [(elevation + math.pi) / math.tau]}
        return {"instr_id": episode.instr_id, "trajectory": {"path": [[name] for name in names], **angles}}
    views = views_along(house, episode, trajectory)
    steps = list(zip(names, VIEW_HEADINGS[views].tolist(), VIEW_ELEVATIONS[views].tolist(), strict=True))
    entry: dict[str, Any] = {"instr_id": episode.instr_id, "trajectory": steps}
    if layout == "reverie":
        named = predicted_object.object_id
        entry["predObjId"] = int(named) if named and named.isdecimal() and str(int(named)) == named else named
    return entry


def write_predictions(
    file: Path, dataset: str, predictions: Predictions, episodes: Sequence[Episode], data: DataFolder
) -> None:
    layout = layout_of(dataset)
    (trajectories, predicted_objects) = predictions
    entries = [
        _entry(
            layout,
            e,
            data.house(e.scan),
            trajectories[e.instr_id],
            predicted_objects.get(e.instr_id, PredictedObject()),
        )
        for e in episodes
    ]
    (write_json_lines if layout == "rxr" else write_json)(file, entries)
