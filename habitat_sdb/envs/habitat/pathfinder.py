"""A house's graph in the place of habitat-sim's navigation mesh. Positions are in Habitat's frame."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
from PIL import Image, ImageDraw

from habitat_sdb.common.errors import UserError
from habitat_sdb.data.houses import House
from habitat_sdb.envs.habitat.poses import Point, is_viewpoint, nearest_viewpoint, to_habitat, viewpoint_at
from habitat_sdb.envs.observation import action_toward

# A map shows the floor this far to each side of an edge, and the viewpoints this far above or below a height.
_HALF_WIDTH_M = 0.5
_HALF_STOREY_M = 1.5
_MARGIN_M = 1.0


class NotOnAGraph(UserError, AttributeError):
    """It is an AttributeError too, since Habitat probes a simulator with `hasattr`."""


def refuse(name: str, remedy: str = "docs/habitat.md lists what can.") -> NoReturn:
    raise NotOnAGraph(f"{name} cannot work on a navigation graph. {remedy}")


class GraphPathfinder:
    """Offers the part of habitat_sim.PathFinder that has a meaning on a graph."""

    is_loaded = True

    def __init__(self, house: House, rng: np.random.Generator) -> None:
        self._house = house
        self._rng = rng
        self._position_N3 = house.position_N3[:, [0, 2, 1]] * (1, 1, -1)
        self._bounds = self._position_N3.min(0) - _MARGIN_M, self._position_N3.max(0) + _MARGIN_M

    def __getattr__(self, name: str) -> NoReturn:
        refuse(f"pathfinder.{name}")

    def get_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return self._bounds

    def is_navigable(self, point: Point) -> bool:
        return is_viewpoint(self._house, point)

    def snap_point(self, point: Point) -> np.ndarray:
        return self._position_N3[nearest_viewpoint(self._house, point)].copy()

    def get_random_navigable_point(self) -> np.ndarray:
        return self._position_N3[self._rng.integers(len(self._house))].copy()

    def get_topdown_view(self, meters_per_pixel: float, height: float) -> np.ndarray:
        """Returns which cells, indexed by z and then x, lie along the edges of the storey at this height."""
        low_3, high_3 = self._bounds
        columns, _, rows = ((high_3 - low_3) / meters_per_pixel).round().astype(int).tolist()
        pixel_N2 = (self._position_N3 - low_3)[:, [0, 2]] / meters_per_pixel
        radius = _HALF_WIDTH_M / meters_per_pixel
        on_storey_N = np.abs(self._position_N3[:, 1] - height) < _HALF_STOREY_M
        joined_NN = self._house.joined_NN & on_storey_N & on_storey_N[:, None]

        image = Image.new("1", (columns, rows))
        draw = ImageDraw.Draw(image)
        for pixel_2 in pixel_N2[on_storey_N]:
            draw.ellipse([*(pixel_2 - radius), *(pixel_2 + radius)], 1)
        for first, second in np.argwhere(np.triu(joined_NN)):
            draw.line(pixel_N2[[first, second]].ravel().tolist(), 1, math.ceil(2 * radius))
            # The floor between three viewpoints that all see each other is taken to be free.
            for third in np.flatnonzero(joined_NN[first] & joined_NN[second]):
                draw.polygon(pixel_N2[[first, second, third]].ravel().tolist(), 1)
        return np.array(image)

    def distance(self, start: Point, goals: Any) -> float:
        """Returns the metres along the graph to one goal, or to the nearest of several."""
        origin = viewpoint_at(self._house, start, "The position")
        targets = [viewpoint_at(self._house, goal, "The position") for goal in np.reshape(goals, (-1, 3))]
        return float(self._house.distance_NN[origin, targets].min())

    def route(self, start: Point, goal: Point) -> list[list[float]]:
        """Returns the viewpoints' positions along the shortest route, and none if there is no route."""
        origin = viewpoint_at(self._house, start, "The position")
        target = viewpoint_at(self._house, goal, "The position")
        route = self._house.shortest_route(origin, target)
        return [to_habitat(self._house.position_N3[viewpoint]) for viewpoint in route] if route[-1] == target else []

    def next_action(self, readings: Mapping[str, np.ndarray], goal: Point, goal_radius: float) -> int:
        """Returns the action that takes the first hop toward a goal. It stops within the radius or without a route."""
        here = int(readings["viewpoint"])
        target = viewpoint_at(self._house, goal, "The goal")
        distance_NN = self._house.distance_NN
        first_hop_NN = self._house.first_hop_NN
        if not goal_radius < distance_NN[here, target] < math.inf:
            return 0
        return action_toward(readings, int(first_hop_NN[here, target]))
