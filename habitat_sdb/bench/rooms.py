"""A generated scene with the weight of a real scan: small, uneven triangles and large textures."""

import tempfile
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from habitat_sdb.common.files import cache_folder
from habitat_sdb.data.glb_writer import write_glb
from habitat_sdb.data.houses import unconnected_house
from habitat_sdb.data.mesh import Surface, Texture
from habitat_sdb.vision.sources.base import Shot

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


def rooms_file(triangles: int = 1_000_000, texture_size: int = 2048, seed: int = 0) -> Path:
    """32 rooms with a texture each and a doorway in every wall. Written once, to the cache folder."""
    name = f"rooms-{triangles}-{texture_size}-{seed}.glb"
    try:
        return _written(cache_folder() / "bench" / name, triangles, texture_size, seed)
    except OSError:
        return _written(Path(_scratch_folder().name) / name, triangles, texture_size, seed)


@cache
def _scratch_folder() -> tempfile.TemporaryDirectory:
    """Stands in for a cache that cannot be written, until the process ends."""
    return tempfile.TemporaryDirectory()


def _written(path: Path, triangles: int, texture_size: int, seed: int) -> Path:
    if not path.exists():
        # A folder that cannot be written is found before the rooms are made, since they take seconds.
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
        rng = np.random.default_rng(seed)
        # Doorways remove a ninth of the triangles.
        cells = round((triangles / (np.prod(_GRID) * 12 * 8 / 9)) ** 0.5)
        origins = [np.append(place, 0) * _ROOM_M for place in product(*map(range, _GRID))]
        write_glb(path, [_room(origin, cells, texture_size, rng) for origin in origins], "jpeg")
    return path


def camera_positions(count: int, seed: int = 0) -> np.ndarray:
    rng = np.random.default_rng(seed)
    place_N2 = rng.integers(_GRID, size=(count, 2)) + rng.uniform(0.15, 0.85, (count, 2))
    return np.insert(place_N2 * _ROOM_M[:2], 2, 1.5, axis=1)


HOUSES = [unconnected_house(str(seed), camera_positions(1000, seed)) for seed in range(2)]


def mixed_shots(count: int, round: int) -> list[Shot]:
    """New positions each round, in one house and the other by turns."""
    return [Shot(HOUSES[shot % len(HOUSES)], (round * count + shot) % 1000) for shot in range(count)]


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
    return Surface(triangles_T35[..., :3], triangles_T35[..., 3:], Texture(_mottled(texture_size, rng)))


def _mottled(size: int, rng: np.random.Generator) -> Image.Image:
    image = Image.new("RGB", (size, size), tuple(rng.integers(40, 230, 3).tolist()))
    for cells, share in ((16, 0.3), (128, 0.2), (512, 0.15)):
        noise = Image.fromarray(rng.integers(256, size=(cells, cells, 3), dtype=np.uint8))
        image = Image.blend(image, noise.resize(image.size, Image.Resampling.BILINEAR), share)
    return image
