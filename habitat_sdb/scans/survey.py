"""A house's graph: the one that is found on its floor, with the user's edits. Shapes: N viewpoints."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

import numpy as np
from scipy.sparse.csgraph import connected_components

from habitat_sdb.common.disk_cache import digest
from habitat_sdb.common.errors import UserError, counted, name_a_few
from habitat_sdb.data.houses import MAX_VIEWPOINTS, House
from habitat_sdb.drawing.floor_plans import storey_levels
from habitat_sdb.scans import SPACING_M
from habitat_sdb.scans.edits import Edits
from habitat_sdb.scans.floor import TO_CAMERA_3, Floor
from habitat_sdb.scans.graph import FEWEST_VIEWPOINTS, LONGEST_EDGE_SHARE, lay_out
from habitat_sdb.scans.plans import Marks
from habitat_sdb.scans.voxels import centres, voxelise

_MIN_FLOOR_CELLS = 40
_FURNITURE_M2 = 8.0
_OFF_FLOOR_M = 2.0
# A roof, or the ground outside, may be larger than the floor that it covers or surrounds.
_OUTDOOR_WEIGHT = 0.1


class Survey:
    """Holds every viewpoint that was found or added. `house` is the largest connected part."""

    def __init__(self, scan: str, corners_T33: np.ndarray, source: Path, spacing_m: float = SPACING_M) -> None:
        self._scan = scan
        self._longest_m = LONGEST_EDGE_SHARE * spacing_m
        self._floor = Floor(voxelise(corners_T33))
        if not len(self._floor) or np.bincount(self._floor.region_C).max() < _MIN_FLOOR_CELLS:
            raise UserError(
                f"{source} has no floor: nothing in it is level and clear enough to stand on. "
                "Check --up and --scale, and that the scan includes the floor."
            )
        layout = lay_out(self._floor, spacing_m)
        if len(layout.position_N3) > MAX_VIEWPOINTS:
            raise UserError(f"{source} needs more than the limit of {MAX_VIEWPOINTS:,} viewpoints. Raise --spacing.")
        names = [str(number) for number in range(len(layout.position_N3))]
        self.layout = digest(layout.position_N3.round(3).tolist())[:6]
        self.notes: list[str] = []
        self._feet = dict(zip(names, layout.position_N3, strict=True))
        self._area = dict(zip(names, layout.area_N.tolist(), strict=True))
        self._indoors = {name for name, indoors in zip(names, layout.indoors_N, strict=True) if indoors}
        self._edges = {frozenset(map(str, edge)) for edge in layout.edges}
        self._guessed = {frozenset(map(str, edge)) for edge in layout.bridges}
        self._rooms: dict[str, str] = {}
        self._check_inside(source)
        self._drop_roof()
        self._levels = storey_levels(np.array(list(self._feet.values()))[:, 2])

    def whole(self) -> House:
        """Returns all the viewpoints, connected or not."""
        return self._house_of(list(self._feet))

    def house(self) -> House:
        whole = self.whole()
        weight_N = [self._area.get(name, 0) * (1 if name in self._indoors else _OUTDOOR_WEIGHT) for name in self._feet]
        part_N = connected_components(whole.joined_NN)[1]
        largest = np.bincount(part_N, weight_N).argmax()
        return self._house_of([name for name, part in zip(self._feet, part_N, strict=True) if part == largest])

    def area_m2(self, viewpoints: Iterable[str]) -> float:
        return sum(self._area.get(name, 0) for name in viewpoints)

    def marks(self) -> Marks:
        left_out = self._feet.keys() - self.house().index.keys()
        guessed = {edge for edge in self._guessed & self._edges if not edge & left_out}
        return Marks(self._rooms, left_out, guessed, self._levels)

    def apply(self, edits: Edits, path: Path) -> None:
        """Raises UserError for an edit that does not fit this house, or that would have no effect."""

        def refuse(problem: str) -> NoReturn:
            raise UserError(f"{path}: {problem}.")

        def check_known(key: str, names: Iterable[str]) -> None:
            if unknown := [name for name in names if name not in self._feet]:
                refuse(f"{key} names {name_a_few(unknown)}, but there is no such viewpoint. See the plans")

        check_known("remove_viewpoints", edits.remove_viewpoints)
        self._remove(set(edits.remove_viewpoints))
        if not 0 < len(self._feet) + len(edits.add_viewpoints) <= MAX_VIEWPOINTS:
            refuse(f"it must leave 1 to {MAX_VIEWPOINTS:,} viewpoints")
        for name, place in edits.add_viewpoints.items():
            if name in self._feet or not re.fullmatch(r"\w{1,12}", name):
                refuse(f"add_viewpoints needs a new name of up to 12 letters and digits in place of {name!r}")
            storey = place[2] if len(place) > 2 else 1
            if storey not in range(1, len(self._levels) + 1) or (len(place) == 2 and len(self._levels) > 1):
                refuse(f"add_viewpoints needs {name} as [x, y, floor], with a floor from 1 to {len(self._levels)}")
            place_3 = np.array([*place[:2], self._levels[int(storey) - 1]])
            if np.linalg.norm(self._floor.position_C3 - place_3, axis=1).min() > _OFF_FLOOR_M:
                refuse(f"add_viewpoints puts {name} more than {_OFF_FLOOR_M:g} m from any floor. Check it on the plan")
            self._add_viewpoint(name, place_3)
        for pair in edits.remove_edges:
            check_known("remove_edges", pair)
            if frozenset(pair) not in self._edges:
                refuse(f"remove_edges names [{', '.join(pair)}], which no edge joins")
        self._edges -= set(map(frozenset, edits.remove_edges))
        for pair in edits.add_edges:
            check_known("add_edges", pair)
            if math.dist(*(self._feet[name][:2] for name in pair)) < 0.01:
                refuse(f"add_edges joins [{', '.join(pair)}], which are in the same place")
            self._add_edge(*pair)
        for room, names in edits.rooms.items():
            check_known("rooms", names)
            self._rooms |= dict.fromkeys(names, " ".join(room.replace("_", " ").split()))
        if alone := edits.add_viewpoints.keys() - self.house().index.keys():
            refuse(f"nothing leads to the added {name_a_few(sorted(alone))}. Move it, or join it in add_edges")

    def remarks(self) -> list[str]:
        """Returns what the user should check on the plans."""
        marks = self.marks()
        remarks = list(self.notes)
        if len(self.house()) < FEWEST_VIEWPOINTS:
            remarks.append("That is too few viewpoints to adapt in. Scan more of the floor, or add viewpoints.")
        if marks.guessed:
            pairs = name_a_few(sorted("-".join(sorted(edge)) for edge in marks.guessed), 6)
            remarks.append(f"Orange edges ({pairs}) cross clutter, a ledge or missing floor. Check them.")
        if marks.left_out:
            remarks.append(
                f"Left out, in grey: {counted(len(marks.left_out), 'viewpoint')} on "
                f"{self.area_m2(marks.left_out):,.0f} m2 that nothing leads to. If a door was shut, add an edge."
            )
        return remarks

    def _check_inside(self, source: Path) -> None:
        """Refuses the top of an object, of a house whose triangles face outwards, or of furniture with no floor."""
        house = self.house()
        lowest = house.position_N3[:, 2].min() - TO_CAMERA_3[2]
        height_V = centres(self._floor.voxels.solid_V)[:, 2]
        if (height_V < lowest - 0.5).mean() > 0.5 and (height_V > lowest + 1).mean() < 0.05:
            raise UserError(
                f"{source} has no floor inside it, only a top. If it is a house, check --up, or flip its normals."
            )
        if self.area_m2(house.viewpoints) < _FURNITURE_M2 and (height_V < lowest - 0.2).mean() > 0.05:
            raise UserError(f"{source} has no floor, only the tops of furniture. Scan the floor too, or check --up.")

    def _drop_roof(self) -> None:
        """Forgets the viewpoints that nothing leads to and that no wall rises above."""
        top = np.percentile(centres(self._floor.voxels.solid_V)[:, 2], 99)
        outside = self._feet.keys() - self._indoors - self.house().index.keys()
        self._remove({name for name in outside if self._feet[name][2] > top - 1})

    def _remove(self, names: set[str]) -> None:
        self._feet = {name: feet_3 for name, feet_3 in self._feet.items() if name not in names}
        self._edges = {edge for edge in self._edges if not edge & names}

    def _house_of(self, names: list[str]) -> House:
        index = {name: number for number, name in enumerate(names)}
        joined_NN = np.zeros((len(names), len(names)), bool)
        for start, end in (edge for edge in self._edges if edge <= index.keys()):
            joined_NN[index[start], index[end]] = True
        position_N3 = (np.array([self._feet[name] for name in names]) + TO_CAMERA_3).round(4)
        return House(self._scan, names, position_N3, joined_NN | joined_NN.T)

    def _add_viewpoint(self, name: str, place_3: np.ndarray) -> None:
        """Stands it on any floor that is there, and joins it to the viewpoints that are a straight walk away."""
        offset_C3 = self._floor.position_C3 - place_3
        apart_C = np.where(np.abs(offset_C3[:, 2]) < 1.5, np.hypot(offset_C3[:, 0], offset_C3[:, 1]), np.inf)
        if apart_C.min() < 0.15:
            place_3[2] = self._floor.position_C3[apart_C.argmin(), 2]
        near = [other for other, feet_3 in self._feet.items() if 0.01 < math.dist(feet_3, place_3) <= self._longest_m]
        near_N3 = np.array([self._feet[other] for other in near]).reshape(-1, 3)
        walks_N = self._floor.can_walk(np.broadcast_to(place_3, near_N3.shape), near_N3)
        self._edges |= {frozenset((name, other)) for other, walks in zip(near, walks_N, strict=True) if walks}
        self._feet[name] = place_3

    def _add_edge(self, start: str, end: str) -> None:
        self._edges.add(frozenset((start, end)))
        self._guessed.discard(frozenset((start, end)))
        if not self._floor.can_see(self._feet[start][None], self._feet[end][None])[0]:
            self.notes.append(f"Your edge {start}-{end} passes through the mesh, as it would through a shut door.")
