"""A house as a graph of viewpoints. Shapes: N viewpoints, E directed edges."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import read_json
from habitat_sdb.data.angles import HEADINGS, VIEW_HEADINGS, VIEW_STEP_RAD, direction_of, nearest_view, wrap

MAX_VIEWPOINTS = 5000
# The simulator lists a neighbour when it is within half of 60 degrees x 640/480 of the view's heading.
_SIGHTING_RAD = math.radians(40)
_FACING_NORTH = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])


class ConnectivityEntry(msgspec.Struct):
    """One viewpoint in Matterport3DSimulator's connectivity file."""

    image_id: str
    pose: Annotated[list[float], msgspec.Meta(min_length=16, max_length=16)]
    included: bool
    unobstructed: list[bool]


class Edges(NamedTuple):
    """Directed edges, sorted by source and then in the simulator's candidate order."""

    source_E: np.ndarray
    target_E: np.ndarray
    view_E: np.ndarray
    heading_E: np.ndarray
    elevation_E: np.ndarray


class House:
    """A house's navigation graph: its viewpoints, their cameras' poses, and which are joined."""

    def __init__(
        self,
        scan: str,
        viewpoints: Sequence[str],
        position_N3: np.ndarray,
        joined_NN: np.ndarray,
        rotation_N33: np.ndarray | None = None,
    ):
        """Positions are those of the camera, in Z-up metres. Rotations take its skybox's frame to the world's."""
        self.rotation_N33 = np.tile(_FACING_NORTH, (len(viewpoints), 1, 1)) if rotation_N33 is None else rotation_N33
        self.scan = scan
        self.viewpoints = list(viewpoints)
        self.index = {viewpoint: index for index, viewpoint in enumerate(viewpoints)}
        self.position_N3 = position_N3
        self.joined_NN = joined_NN

    def __len__(self) -> int:
        return len(self.viewpoints)

    @cached_property
    def edges(self) -> Edges:
        """Every directed edge, with its direction and the view that faces along it."""
        source_E, target_E = np.nonzero(self.joined_NN)
        # The simulator holds positions in float32, which shows in the direction of a short edge.
        position_N3 = self.position_N3.astype(np.float32).astype(np.float64)
        heading_E, elevation_E = direction_of(position_N3[target_E] - position_N3[source_E])
        # Reference agents meet their neighbours while turning through the lowest row of views.
        turn_E12 = np.abs(wrap(heading_E[:, None] - VIEW_HEADINGS[:HEADINGS]))
        first_E = (turn_E12 <= _SIGHTING_RAD).argmax(1)
        offset_E = np.hypot(turn_E12[np.arange(len(first_E)), first_E], elevation_E + VIEW_STEP_RAD)
        order = np.lexsort((offset_E, first_E, source_E))
        columns = source_E, target_E, nearest_view(heading_E, elevation_E), heading_E, elevation_E
        return Edges(*(column[order] for column in columns))

    @property
    def distance_NN(self) -> np.ndarray:
        """The metres along the graph between each pair of viewpoints."""
        return self._shortest_paths[0]

    @property
    def first_hop_NN(self) -> np.ndarray:
        """The first hop from each viewpoint toward each other, which is the start itself if there is no route."""
        return self._shortest_paths[1]

    @cached_property
    def _shortest_paths(self) -> tuple[np.ndarray, np.ndarray]:
        from scipy.sparse import csr_matrix
        from scipy.sparse.csgraph import dijkstra

        source, target = np.nonzero(self.joined_NN)
        length = np.linalg.norm(self.position_N3[source] - self.position_N3[target], axis=1)
        graph = csr_matrix((length, (source, target)), shape=self.joined_NN.shape)
        distance_NN, before_NN = dijkstra(graph, return_predecessors=True)
        first_hop_NN = np.where(before_NN.T < 0, np.arange(len(self))[:, None], before_NN.T)
        # A run may hold this table for a thousand houses.
        return distance_NN, first_hop_NN.astype(np.int16)

    def shortest_route(self, start: int, goal: int) -> list[int]:
        """Returns the viewpoints from `start` to `goal`, or `start` alone if there is no route."""
        route = [start]
        first_hop_NN = self.first_hop_NN
        while first_hop_NN[route[-1], goal] != route[-1]:
            route.append(int(first_hop_NN[route[-1], goal]))
        return route

    def walk(self, viewpoints: Sequence[str]) -> list[int]:
        """Returns a walk's indices, with consecutive repeats merged. Raises ValueError unless it follows edges."""
        walk: list[int] = []
        for viewpoint in viewpoints:
            index = self.index.get(viewpoint)
            if index is None:
                raise ValueError(f"names {viewpoint}, which is not a viewpoint of house {self.scan}")
            if walk and walk[-1] == index:
                continue
            if walk and not self.joined_NN[walk[-1], index]:
                raise ValueError(f"jumps from {self.viewpoints[walk[-1]]} to {viewpoint}, which are not connected")
            walk.append(index)
        return walk


def read_house(scan: str, path: Path) -> House:
    """Returns the graph of a connectivity file's included viewpoints."""
    entries = read_json(path, list[ConnectivityEntry])
    if len(entries) > MAX_VIEWPOINTS:
        raise UserError(f"{path} has {len(entries):,} viewpoints; the limit is {MAX_VIEWPOINTS:,}.")
    if any(len(entry.unobstructed) != len(entries) for entry in entries):
        raise UserError(f"{path}: each `unobstructed` list needs one flag for each of the {len(entries)} entries.")
    if len({entry.image_id for entry in entries}) != len(entries):
        raise UserError(f"{path} lists a viewpoint twice.")
    included = [index for index, entry in enumerate(entries) if entry.included]
    if not included:
        raise UserError(f"{path} has no included viewpoint.")
    joined_NN = np.array([entries[index].unobstructed for index in included])[:, included]
    np.fill_diagonal(joined_NN, False)
    if (joined_NN != joined_NN.T).any():
        raise UserError(f"{path} has a one-way edge; `unobstructed` must be symmetric.")
    pose_N44 = np.array([entries[index].pose for index in included]).reshape(-1, 4, 4)
    if not np.isfinite(pose_N44).all():
        raise UserError(f"{path} has a pose that is not a finite number.")
    return House(
        scan,
        [entries[index].image_id for index in included],
        pose_N44[:, :3, 3].copy(),
        joined_NN,
        pose_N44[:, :3, :3].copy(),
    )


def unconnected_house(scan: str, position_N3: np.ndarray) -> House:
    """Returns a house with these camera positions and no edges, for a scene that has no graph."""
    count = len(position_N3)
    return House(scan, [str(index) for index in range(count)], position_N3, np.zeros((count, count), bool))


def connectivity_entries(house: House) -> list[ConnectivityEntry]:
    """Returns the entries of a house's connectivity file."""
    pose_N34 = np.concatenate([house.rotation_N33, house.position_N3[..., None]], 2)
    return [
        ConnectivityEntry(viewpoint, [*pose.ravel().tolist(), 0, 0, 0, 1], True, joined.tolist())
        for viewpoint, pose, joined in zip(house.viewpoints, pose_N34, house.joined_NN, strict=True)
    ]
