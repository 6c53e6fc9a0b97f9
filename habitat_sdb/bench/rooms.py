"""The generated houses that the picture benchmarks draw, and the places that they are seen from."""

import tempfile
from functools import cache
from pathlib import Path

from habitat_sdb.common.files import cache_folder
from habitat_sdb.data.glb_writer import write_glb
from habitat_sdb.data.houses import unconnected_house
from habitat_sdb.vision.rooms import camera_positions, rooms_mesh
from habitat_sdb.vision.sources.base import CameraPose


def rooms_file(triangles: int = 1_000_000, texture_size: int = 2048, seed: int = 0) -> Path:
    """Returns a .glb of generated rooms, which is written once, to the cache folder."""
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
        write_glb(path, rooms_mesh(triangles, texture_size, seed).surfaces, "jpeg")
    return path


HOUSES = [unconnected_house(str(seed), camera_positions(1000, seed)) for seed in range(2)]


def mixed_shots(count: int, round: int) -> list[CameraPose]:
    """Returns camera poses that are new each round, in one house and the other by turns."""
    return [CameraPose(HOUSES[shot % len(HOUSES)], (round * count + shot) % 1000) for shot in range(count)]
