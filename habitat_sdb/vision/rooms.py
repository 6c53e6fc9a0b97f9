"""Generates a scene as heavy as a real scan, with small, uneven triangles and large textures."""

from itertools import product

import numpy as np
from PIL import Image

from habitat_sdb.data.mesh import Mesh, Surface, Texture

_GRID = (8, 4)
_ROOM_M = np.array([5.0, 4.0, 2.8])
# For each of a room's six sides: a corner and two edges, whose cross product points into the room.
_SIDES = np.array(
    [
        [[0, 0, 0], [1, 0, 0], [0, 1, 0]],
        [[0, 0, 1], [0, 1, 0], [1, 0, 0]],
        [[1, 0, 0], [-1, 0, 0], [0, 0, 1]],
        [[0, 1, 0], [1, 0, 0], [0, 0, 1]],
        [[0, 0, 0], [0, 1, 0], [0, 0, 1]],
        [[1, 1, 0], [0, -1, 0], [0, 0, 1]],
    ]
)


def rooms_mesh(triangles: int, texture_size: int, seed: int) -> Mesh:
    """Returns 32 rooms, with a texture each and a doorway in every wall."""
    rng = np.random.default_rng(seed)
    # Doorways remove a ninth of the triangles.
    cells = round((triangles / (np.prod(_GRID) * 12 * 8 / 9)) ** 0.5)
    origins = [np.append(place, 0) * _ROOM_M for place in product(*map(range, _GRID))]
    return Mesh([_room(origin, cells, texture_size, rng) for origin in origins])


def camera_positions(count: int, seed: int = 0) -> np.ndarray:
    rng = np.random.default_rng(seed)
    place_N2 = rng.integers(_GRID, size=(count, 2)) + rng.uniform(0.15, 0.85, (count, 2))
    return np.insert(place_N2 * _ROOM_M[:2], 2, 1.5, axis=1)


def _room(origin: np.ndarray, cells: int, texture_size: int, rng: np.random.Generator) -> Surface:
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, cells + 1)] * 2, indexing="ij"), -1)
    pieces = []
    for side, (corner, *edges) in enumerate(_SIDES):
        position = origin + (corner + grid @ np.array(edges)) * _ROOM_M
        position[1:-1, 1:-1] += rng.uniform(0, 0.012, (cells - 1, cells - 1, 1)) * np.cross(*edges)
        vertex = np.concatenate([position, (grid + np.array([side % 3, side // 3])) / (3, 2)], -1)
        quads = np.stack([vertex[:-1, :-1], vertex[1:, :-1], vertex[1:, 1:], vertex[:-1, 1:]], 2)
        middle = grid[:-1, :-1] + 0.5 / cells
        doorway = (np.abs(middle[..., 0] - 0.5) < 1 / 9) & (middle[..., 1] < 0.75) & (side >= 2)
        pieces.append(quads[~doorway][:, [[0, 1, 2], [0, 2, 3]]].reshape(-1, 3, 5))
    triangles_T35 = np.concatenate(pieces)
    return Surface(triangles_T35[..., :3], triangles_T35[..., 3:], Texture(noise_image(texture_size, rng)))


def noise_image(size: int, rng: np.random.Generator) -> Image.Image:
    image = Image.new("RGB", (size, size), tuple(rng.integers(40, 230, 3).tolist()))
    for cells, fraction in ((16, 0.3), (128, 0.2), (512, 0.15)):
        noise = Image.fromarray(rng.integers(256, size=(cells, cells, 3), dtype=np.uint8))
        image = Image.blend(image, noise.resize(image.size, Image.Resampling.BILINEAR), fraction)
    return image
