"""Objects for generated houses: a two-coloured tile in the middle of each box, facing its viewpoint."""

import zlib
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from habitat_sdb.data.boxes import Boxes
from habitat_sdb.data.folder import scene_file
from habitat_sdb.data.glb_writer import write_glb
from habitat_sdb.data.houses import House
from habitat_sdb.data.mesh import Surface, Texture

_COLOURS = [colour for colour in product(range(0, 256, 51), repeat=3) if max(colour) - min(colour) >= 153]
_NEAREST_M = 0.25
_FARTHEST_M = 0.4
_HALF_WIDTH = 0.16
_HALF_HEIGHT = 0.3
_QUAD = np.array([[-1, 0], [-1, 1], [1, 1], [1, 0]])[[[0, 1, 2], [0, 2, 3]]]


def object_tiles(house: House, boxes: Sequence[Mapping[str, Boxes]]) -> list[Surface]:
    """Returns a tile for each object, coloured by its name. Smaller ones stand nearer, so that none is hidden."""
    corners = []
    colours = []
    for position, objects in zip(house.position_N3, boxes, strict=True):
        by_size = sorted(objects.values(), key=lambda box: box.size[0] * box.size[1])
        for box, distance in zip(by_size, np.linspace(_NEAREST_M, _FARTHEST_M, len(by_size)), strict=True):
            for half in (-1, 0):
                rays = box.rays(0.5 + _HALF_WIDTH * _QUAD[..., 0], 0.5 + _HALF_HEIGHT * (half + _QUAD[..., 1]))
                corners.append(position + distance * rays)
                colours += [zlib.crc32(f"{half} {box.name}".encode()) % len(_COLOURS)] * len(_QUAD)
    if not corners:
        return []
    uv_T32 = np.stack(np.broadcast_arrays((np.array(colours)[:, None] + 0.5) / len(_COLOURS), np.full(3, 0.5)), 2)
    return [Surface(np.concatenate(corners), uv_T32, Texture(Image.fromarray(np.array([_COLOURS], np.uint8))))]


def write_scenes(
    root: Path, houses: str, house: House, surfaces: list[Surface], boxes: Sequence[Mapping[str, Boxes]] | None
) -> None:
    """Writes the bare house and, if there are boxes, the house with its objects."""
    write_glb(root / scene_file(houses, house.scan), surfaces)
    if boxes is not None:
        write_glb(root / scene_file(houses, house.scan, with_objects=True), surfaces + object_tiles(house, boxes))
