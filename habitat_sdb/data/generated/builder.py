"""Builds a textured mesh around a graph, given each viewpoint's type of room."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from habitat_sdb.data.generated import decor
from habitat_sdb.data.generated.floor_plan import ROOM_HEIGHT_M, Cell, Side, cross_2d, plan_cells
from habitat_sdb.data.houses import House
from habitat_sdb.data.mesh import Surface, Texture

_DOOR_HEIGHT_M = 2.3
_TEXTURE_M = 2.7
_PALETTE = ("palette", "")
# A box's faces, as corners numbered x + 2y + 4z, counter-clockwise from outside, and each face's shade.
_BOX_FACES = np.array([[4, 5, 7, 6], [1, 3, 7, 5], [0, 4, 6, 2], [2, 6, 7, 3], [0, 1, 5, 4], [0, 2, 3, 1]])
_BOX_SHADES = np.array([0, 2, 2, 1, 1, 3])
_BOX_CORNERS = np.array([[x, 2 + y, 4 + z] for z in (0, 1) for y in (0, 1) for x in (0, 1)])


def build_house(
    house: House, rooms: Sequence[str], rng: np.random.Generator, looks: Mapping[str, decor.Decor] = decor.ROOMS
) -> list[Surface]:
    """Returns the floors, walls, doors and furniture of a house whose viewpoints are in these types of room."""
    builder = _Builder(rng, looks)
    for viewpoint, cell in enumerate(plan_cells(house)):
        room = rooms[viewpoint]
        builder.add_floor_and_ceiling(cell, room)
        walls = []
        for side in cell.sides:
            builder.add_steps(side, cell, room)
            if not (side.neighbour >= 0 and rooms[side.neighbour] == room and side.openings):
                walls += builder.add_wall(side, cell, room, _is_level(house, viewpoint, side.neighbour))
        furniture = looks[room].furniture
        if furniture:
            builder.add_furniture(decor.FURNITURE[furniture], walls, cell)
    return builder.surfaces()


def _is_level(house: House, viewpoint: int, neighbour: int) -> bool:
    """Returns whether every edge nearby is level enough to pass under a lintel."""
    near = house.joined_NN[viewpoint] | house.joined_NN[neighbour]
    return neighbour >= 0 and np.abs(house.position_N3[near, 2] - house.position_N3[viewpoint, 2]).max(initial=0) < 0.6


class _Builder:
    def __init__(self, rng: np.random.Generator, looks: Mapping[str, decor.Decor]) -> None:
        self._rng = rng
        self._looks = looks
        # By (part, room): arrays of triangles whose corners are x, y, z, u, v.
        self._triangles: defaultdict[tuple[str, str], list[np.ndarray]] = defaultdict(list)

    def surfaces(self) -> list[Surface]:
        """Returns all that has been added, as one textured surface for each part of each type of room."""
        tint = self._rng.uniform(0.94, 1.04, 3)
        surfaces = []
        for (part, room), pieces in self._triangles.items():
            if (part, room) == _PALETTE:
                image = decor.palette_image()
            else:
                paint = decor.wall_image if part == "wall" else decor.floor_image
                image = paint(self._looks[room], tint, self._rng)
            triangles_T35 = np.concatenate(pieces)
            surfaces.append(Surface(triangles_T35[..., :3], triangles_T35[..., 3:], Texture(image)))
        return surfaces

    def add_floor_and_ceiling(self, cell: Cell, room: str) -> None:
        """Adds a cell's floor and ceiling, unless stairs pass through them."""
        outline = np.array([side.start for side in cell.sides])
        if cell.has_floor:
            floor = np.insert(outline, 2, cell.floor_z, axis=1)
            self._add(("floor", room), floor, outline / _TEXTURE_M)
        if cell.has_ceiling:
            ceiling = np.insert(outline[::-1], 2, cell.floor_z + ROOM_HEIGHT_M, axis=1)
            self._add(_PALETTE, ceiling, _palette_uv(decor.FRAME_COLOUR, 1))

    def add_steps(self, side: Side, cell: Cell, room: str) -> None:
        """Adds outward faces below the floor and above the ceiling, to close gaps to cells at other heights."""
        if side.neighbour < 0:
            return
        ceiling_z = cell.floor_z + ROOM_HEIGHT_M
        along = side.end - side.start
        # Set back a little, or they would flicker against the neighbour's wall.
        inward = 0.01 * np.array([-along[1], along[0]]) / np.hypot(*along)
        start = side.end + inward
        end = side.start + inward
        if cell.has_floor:
            riser = _upright(start, end, cell.floor_z - 0.3, cell.floor_z)
            self._add(("floor", room), riser, riser[:, ::2] / _TEXTURE_M)
        if cell.has_ceiling:
            soffit = _upright(start, end, ceiling_z, ceiling_z + 0.3)
            self._add(_PALETTE, soffit, _palette_uv(decor.FRAME_COLOUR, 2))

    def add_wall(self, side: Side, cell: Cell, room: str, lintels: bool) -> list[np.ndarray]:
        """Adds a wall with its doorways, and returns the two ends of each solid stretch."""
        length = np.hypot(*(side.end - side.start))
        along = (side.end - side.start) / length
        cuts = [0, *(place for opening in side.openings for place in opening), length]
        solid = []
        for index, (low, high) in enumerate(pairwise(cuts)):
            is_door = index % 2 == 1
            if high <= low or (is_door and not lintels):
                continue
            ends = side.start + np.outer([low, high], along)
            bottom = _DOOR_HEIGHT_M if is_door else 0
            quad = _upright(ends[0], ends[1], cell.floor_z + bottom, cell.floor_z + ROOM_HEIGHT_M)
            down = 1 - (quad[:, 2] - cell.floor_z) / ROOM_HEIGHT_M
            self._add(("wall", room), quad, np.stack([np.array([low, low, high, high]) / _TEXTURE_M, down], 1))
            if not is_door:
                solid.append(ends)
            elif low > 0 and high < length:
                frame = [(x - 0.04, x + 0.04, 0, 0.06, 0, bottom, decor.FRAME_COLOUR) for x in (low, high)]
                head = (low - 0.04, high + 0.04, 0, 0.06, bottom, bottom + 0.08, decor.FRAME_COLOUR)
                self._add_boxes([*frame, head], side.start, along, cell.floor_z)
        return solid

    def add_furniture(self, boxes: list[decor.Box], walls: list[np.ndarray], cell: Cell) -> None:
        """Adds furniture against the longest wall where it fits inside the cell and clear of every walkway."""
        extents = np.array([box[:4] for box in boxes])
        half_width = np.abs(extents[:, :2]).max()
        depth = extents[:, 3].max()
        corners = np.array([side.start for side in cell.sides])
        ends = np.array([side.end for side in cell.sides])
        fraction = np.linspace(0, 1, 12)[:, None, None]
        walked = (cell.walkways_E22[:, 0] * fraction + cell.walkways_E22[:, 1] * (1 - fraction)).reshape(-1, 2)
        for start, end in sorted(walls, key=lambda ends: -np.hypot(*(ends[1] - ends[0]))):
            length = np.hypot(*(end - start))
            if length < 1.6 * half_width:
                return
            along = (end - start) / length
            scale = min(length / (2.05 * half_width), 1)
            origin = (start + end) / 2
            inward = np.array([-along[1], along[0]])
            front = origin + scale * (np.outer([-half_width, half_width], along) + depth * inward)
            inside = (cross_2d(ends - corners, front[:, None] - corners) > 0).all()
            across = np.abs((walked - origin) @ along)
            out = (walked - origin) @ inward
            if inside and cell.has_floor and not ((across < half_width + 0.3) & (abs(out) < depth + 0.3)).any():
                self._add_boxes(boxes, origin + 0.03 * inward, along * scale, cell.floor_z)
                return

    def _add_boxes(self, boxes: list[decor.Box], origin: np.ndarray, along: np.ndarray, floor_z: float) -> None:
        axes = np.array([[*along, 0], [-along[1], along[0], 0], [0, 0, 1]])
        corners_B83 = np.array([box[:6] for box in boxes])[:, _BOX_CORNERS] @ axes + [*origin, floor_z]
        uv_B612 = np.array([[[_palette_uv(box[6], shade)] for shade in _BOX_SHADES] for box in boxes])
        self._add(_PALETTE, corners_B83[:, _BOX_FACES], uv_B612)

    def _add(self, key: tuple[str, str], polygons: np.ndarray, uv: np.ndarray | tuple[float, float]) -> None:
        """Adds convex polygons shaped (..., corners, 3), as fans of triangles."""
        corners = np.concatenate([polygons, np.broadcast_to(uv, (*polygons.shape[:-1], 2))], -1)
        fan = [[0, index, index + 1] for index in range(1, corners.shape[-2] - 1)]
        self._triangles[key].append(corners[..., fan, :].reshape(-1, 3, 5))


def _upright(start: np.ndarray, end: np.ndarray, bottom: float, top: float) -> np.ndarray:
    """Returns a vertical quad that faces left of the direction from `start` to `end`."""
    return np.array([[*start, bottom], [*start, top], [*end, top], [*end, bottom]])


def _palette_uv(colour: str, shade: int) -> tuple[float, float]:
    return (decor.COLOURS.index(colour) + 0.5) / len(decor.COLOURS), (shade + 0.5) / len(decor.SHADES)
