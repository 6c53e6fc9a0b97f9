"""Which reader a scene file takes, and which files make up the scene."""

from pathlib import Path

from habitat_sdb.common.errors import UserError
from habitat_sdb.data.mesh import Mesh

_COMPANIONS = (".mtl", ".jpg", ".jpeg", ".png", ".bmp", ".tga", ".tif", ".tiff", ".webp")
_MAX_FILE_BYTES = 8 << 30


def scene_files(path: Path) -> list[Path]:
    if not path.is_file():
        raise UserError(f"Cannot read the scene {path}: No such file.")
    if path.suffix.lower() == ".glb":
        return [path]
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise UserError(f"Cannot use the scene {path}: it is larger than the limit of 8 GiB.")
    beside = [*path.parent.glob("*"), *path.parent.glob("*/*")]
    return [path, *sorted(other for other in beside if other.suffix.lower() in _COMPANIONS and other.is_file())]


def read_mesh(path: Path) -> Mesh:
    if path.suffix.lower() in (".obj", ".ply"):
        from habitat_sdb.vision.meshes.obj_ply import read_obj_or_ply

        return read_obj_or_ply(path)
    from habitat_sdb.vision.meshes.glb import read_glb

    return read_glb(path)
