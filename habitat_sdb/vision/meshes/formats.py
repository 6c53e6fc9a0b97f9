"""Chooses a scene file's reader, and lists the files that make up the scene. Shapes: T triangles."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from habitat_sdb.common.errors import UserError
from habitat_sdb.data.mesh import Mesh, Surface
from habitat_sdb.vision.meshes import gltf, obj, ply
from habitat_sdb.vision.meshes.companions import UNCOLOURED

_READERS = {".glb": gltf, ".gltf": gltf, ".obj": obj, ".ply": ply}
_MAX_FILE_BYTES = 8 << 30
# Each of a room's six sides gets a brightness of its own.
_LIGHT_DIRECTION = np.array([0.27, 0.53, 0.8], np.float32)


def scene_files(path: Path) -> list[Path]:
    """Returns the scene file, and then every buffer, material library and texture that it is drawn from."""
    with _naming_errors(path):
        return [path, *sorted(set(_READERS[path.suffix.lower()].companion_files(path)))]


def read_mesh(path: Path) -> Mesh:
    """Reads a .glb, .gltf, .obj or .ply file, in the file's own axes and units."""
    # Numbers that overflow are refused below.
    with _naming_errors(path), np.errstate(all="ignore"):
        surfaces = [surface for surface in _READERS[path.suffix.lower()].read(path) if len(surface.corners_T33)]
        if not surfaces:
            raise ValueError("it has no triangles; points and lines cannot be drawn, so export it as a mesh")
        if not all(np.isfinite(surface.corners_T33).all() for surface in surfaces):
            raise ValueError("a vertex is not a finite number")
        featureless = all(map(_is_plain_grey, surfaces))
        return Mesh([_shaded(s) if featureless or s.texture is UNCOLOURED else s for s in map(_finite_uv, surfaces)])


@contextmanager
def _naming_errors(path: Path) -> Iterator[None]:
    """Checks that a scene file can be opened, and turns whatever is wrong inside it into an error that names it."""
    if not path.is_file():
        raise UserError(f"Cannot read the scene {path}: No such file.")
    if path.suffix.lower() not in _READERS:
        raise UserError(f"Cannot use the scene {path}: export it as one of {', '.join(_READERS)}.")
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise UserError(f"Cannot use the scene {path}: it is larger than the limit of 8 GiB.")
    if not path.stat().st_size:
        raise UserError(f"Cannot use the scene {path}: it is empty. Copy it again.")
    try:
        yield
    except (ValueError, OSError) as error:
        raise UserError(f"Cannot use the scene {path}: {str(error).rstrip('.')}.") from error
    except (LookupError, TypeError, AttributeError, ArithmeticError, RecursionError, struct.error) as error:
        raise UserError(f"Cannot use the scene {path}: it is malformed ({error!r}). Export it again.") from error


def _finite_uv(surface: Surface) -> Surface:
    """Zeroes the NaNs that exporters write for the texture coordinates of faces that were never unwrapped."""
    if np.isfinite(surface.uv_T32).all():
        return surface
    return surface._replace(uv_T32=np.nan_to_num(surface.uv_T32, posinf=0, neginf=0))


def _is_plain_grey(surface: Surface) -> bool:
    """Returns whether a surface has one grey all over, which is what exporters give to one that never had colours."""
    if surface.texture.image.size != (1, 1) or np.ptp(np.asarray(surface.texture.decoded())[..., :3]):
        return False
    return surface.colours_T33 is None or not np.ptp(surface.colours_T33)


def _shaded(surface: Surface) -> Surface:
    """Darkens each triangle by which way it faces, so that an unlit renderer shows its shape."""
    first_T3, second_T3, third_T3 = surface.corners_T33.swapaxes(0, 1)
    normal_T3 = np.cross(second_T3 - first_T3, third_T3 - first_T3)
    facing_T = np.nan_to_num(normal_T3 @ _LIGHT_DIRECTION / np.linalg.norm(normal_T3, axis=1)).clip(-1, 1)
    # Some exporters fill the colours that a mesh does not have with black.
    level = 255 if surface.colours_T33 is None else int(surface.colours_T33.max()) or 255
    grey_T = (level * (0.65 + 0.33 * facing_T)).astype(np.uint8)
    colours_T33 = np.broadcast_to(grey_T[:, None, None], surface.corners_T33.shape)
    return surface._replace(colours_T33=colours_T33)
