"""Reading predictions in the leaderboards' forms, DUET's and HAMT's, and writing them in the leaderboards'."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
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
_Step = list[Any] | str


class Predictions(NamedTuple):
    """Where an agent went, and which object it named there, by episode id."""

    trajectories: Trajectories
    predicted_objects: Mapping[str, PredictedObject] = {}


class _SoonTrajectory(msgspec.Struct):
    """One walk, and the direction of the object where it ends. Each angle runs from 0 to 1."""

    path: list[_Step]
    obj_heading: tuple[float | None] | float | None
    obj_elevation: tuple[float | None] | float | None


class Prediction(msgspec.Struct):
    """One entry of a predictions file, in any of the forms."""

    instr_id: int | str | None = None
    trajectory: list[_Step | _SoonTrajectory] | _SoonTrajectory | None = None
    instruction_id: int | str | None = None
    path: list[_Step] | None = None
    predObjId: int | str | None = None
    pred_objid: int | str | None = None
    episode: str | None = None  # in SOON, whose `instr_id` stands for a description from any of its starts

    def __post_init__(self) -> None:
        if (self.instr_id is None or self.trajectory is None) and (self.instruction_id is None or self.path is None):
            raise ValueError("a prediction needs `instr_id` and `trajectory`, or RxR's `instruction_id` and `path`")

    @property
    def episode_id(self) -> str:
        """The id that the entry gives for its episode."""
        return self.episode or str(self.instruction_id if self.instr_id is None else self.instr_id)

    def one_for_each_walk(self) -> list["Prediction"]:
        """Returns the entry alone or, if it lists SOON's walks from several starts, an entry for each."""
        listed = self.trajectory if isinstance(self.trajectory, list) else []
        if listed and all(isinstance(walk, _SoonTrajectory) for walk in listed):
            return [msgspec.structs.replace(self, trajectory=walk) for walk in listed]
        return [self]

    def viewpoints(self) -> list[str]:
        """Returns the ids of the viewpoints passed, in order."""
        given = self.trajectory.path if isinstance(self.trajectory, _SoonTrajectory) else self.trajectory or self.path
        steps = [step if isinstance(step, list) else [step] for step in given or []]
        return [str(item) for step in steps for item in step if not isinstance(item, int | float)]

    def predicted_object(self) -> PredictedObject:
        """Returns the object that the entry names or points at."""
        if isinstance(self.trajectory, _SoonTrajectory):
            angles = self.trajectory.obj_heading, self.trajectory.obj_elevation
            x, y = (angle[0] if isinstance(angle, tuple) else angle for angle in angles)
            if x is None or y is None:
                return PredictedObject()
            return PredictedObject(direction=(x * math.tau, y * math.tau - math.pi))
        named = self.pred_objid if self.predObjId is None else self.predObjId
        return PredictedObject(None if named is None else str(named))


def read_predictions(file: Path, episodes: Sequence[Episode], data: DataFolder, partial: bool = False) -> Predictions:
    """Returns a file's predictions, after checking that each walks its episode's graph from its start."""
    trajectories = {}
    predicted_objects = {}
    for episode, prediction in _with_episodes(file, episodes, data):
        try:
            if episode.instr_id in trajectories:
                raise ValueError("appears twice")
            trajectories[episode.instr_id] = _checked_trajectory(prediction, episode, data.house(episode.scan))
        except ValueError as error:
            raise UserError(f"{file}: episode {episode.instr_id} {error}.") from error
        predicted_objects[episode.instr_id] = prediction.predicted_object()
    if not trajectories:
        raise UserError(f"{file} holds no predictions.")
    missing = [episode.instr_id for episode in episodes if episode.instr_id not in trajectories]
    if missing and not partial:
        raise UserError(
            f"{file} misses {len(missing):,} of {len(episodes):,} episodes ({name_a_few(missing)}). "
            "Pass --partial to score the rest."
        )
    return Predictions(trajectories, predicted_objects)


def soon_description(episode: Episode) -> int | str:
    """Returns the number by which SOON's scorer knows an episode's description. DUET's path ids begin with it."""
    number = episode.instr_id.rpartition("_")[0].partition("-")[0]
    return int(number) if number.isdecimal() else episode.instr_id


def _with_episodes(file: Path, episodes: Sequence[Episode], data: DataFolder) -> Iterator[tuple[Episode, Prediction]]:
    """Yields each of a file's predictions with its episode."""
    by_id = {episode.instr_id: episode for episode in episodes}
    by_start: defaultdict[tuple[str, ...], list[Episode]] = defaultdict(list)
    for episode in episodes:
        by_start[str(soon_description(episode)), data.house(episode.scan).viewpoints[episode.path[0]]].append(episode)
    unknown = []
    for prediction in (walk for entry in read_records(file, Prediction) for walk in entry.one_for_each_walk()):
        given = prediction.episode_id
        # HAMT puts the path's id before RxR's own, which is the only kind that is a bare number.
        own = given.partition("_")[2]
        starts_so = by_start.get((given, *prediction.viewpoints()[:1]))
        if given in by_id:
            yield by_id[given], prediction
        elif own.isdecimal() and own in by_id:
            yield by_id[own], prediction
        elif isinstance(prediction.trajectory, _SoonTrajectory) and starts_so:
            if len({(episode.path, episode.target) for episode in starts_so}) > 1:
                alike = name_a_few(episode.instr_id for episode in starts_so)
                raise UserError(f"{file}: `instr_id` {given} and its start fit {alike}. Name one as its `episode`.")
            # The last one stays, so that a further prediction is reported as a repeat.
            yield starts_so.pop(0) if len(starts_so) > 1 else starts_so[0], prediction
        else:
            unknown.append(given)
    if unknown:
        raise UserError(f"{file} has episodes that are not in this split: {name_a_few(unknown)}. Check --split.")


def _checked_trajectory(prediction: Prediction, episode: Episode, house: House) -> list[int]:
    viewpoints = prediction.viewpoints()
    if len(viewpoints) > MAX_TRAJECTORY_STEPS:
        raise ValueError(f"has more than the limit of {MAX_TRAJECTORY_STEPS:,} steps")
    trajectory = house.walk(viewpoints)
    if trajectory[:1] != [episode.path[0]]:
        raise ValueError(f"does not begin at its start, {house.viewpoints[episode.path[0]]}")
    return trajectory


def views_along(house: House, episode: Episode, trajectory: Sequence[int]) -> np.ndarray:
    """Returns the view that the agent faces at each viewpoint of its trajectory."""
    arrivals = nearest_view(*direction_of(np.diff(house.position_N3[list(trajectory)], axis=0)))
    return np.append(nearest_view(episode.heading), arrivals)


def _as_number(name: str | None) -> int | str | None:
    """Returns an id as a number, unless that would change it."""
    return int(name) if name and name.isdecimal() and str(int(name)) == name else name


def _entry(
    layout: str, episode: Episode, house: House, trajectory: Sequence[int], predicted_object: PredictedObject
) -> dict[str, Any]:
    names = [house.viewpoints[index] for index in trajectory]
    if layout == "rxr":
        return {"instruction_id": _as_number(episode.instr_id), "path": names}
    views = views_along(house, episode, trajectory)
    steps = list(zip(names, VIEW_HEADINGS[views].tolist(), VIEW_ELEVATIONS[views].tolist(), strict=True))
    if layout == "soon":
        # The scorer needs numbers. Where no object was named, this elevation lies outside every outline.
        heading, elevation = predicted_object.direction or (0, -math.pi)
        angles = {"obj_heading": [heading % math.tau / math.tau], "obj_elevation": [(elevation + math.pi) / math.tau]}
        walks = [{"path": steps, **angles}]
        return {"instr_id": soon_description(episode), "trajectory": walks, "episode": episode.instr_id}
    entry: dict[str, Any] = {"instr_id": episode.instr_id, "trajectory": steps}
    if layout == "reverie":
        entry["predObjId"] = _as_number(predicted_object.object_id)
    return entry


def write_predictions(
    file: Path, dataset: str, predictions: Predictions, episodes: Sequence[Episode], data: DataFolder
) -> None:
    """Writes the episodes' predictions in the form of the benchmark's leaderboard."""
    layout = layout_of(dataset)
    entries = []
    for episode in episodes:
        trajectory = predictions.trajectories[episode.instr_id]
        predicted_object = predictions.predicted_objects.get(episode.instr_id, PredictedObject())
        entries.append(_entry(layout, episode, data.house(episode.scan), trajectory, predicted_object))
    (write_json_lines if layout == "rxr" else write_json)(file, entries)
