"""Reads Z-up OBJ and PLY meshes, such as Matterport3D's `matterport_mesh` and `house_segmentations` releases."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from PIL import Image

from habitat_sdb.common.errors import UserError
from habitat_sdb.data.mesh import MAX_TRIANGLES, EncodedImage, Mesh, Surface, Texture, open_image, plain_texture


class _Companions(trimesh.resolvers.FilePathResolver):
    """Notes what could not be read, since trimesh carries on without it."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        # A scene that is itself a link may keep its companions where it leads.
        self.folder, self._homes = path.parent, (path.parent.resolve(), path.resolve().parent)
        self.problems: list[str] = []

    def get(self, name: str) -> bytes:
        relative = Path(name.strip().replace("\\", "/"))
        try:
            inside = any(map((self.folder / relative).resolve().is_relative_to, self._homes))
            if relative.is_absolute() or ".." in relative.parts or len(relative.parts) > 2 or not inside:
                raise OSError("it is not in the scene's folder or one just below it")
            content = (self.folder / relative).read_bytes()
            if relative.suffix.lower() != ".mtl":
                open_image(content)
        except (OSError, Image.DecompressionBombError) as error:
            self.problems.append(f"it needs {name}, which cannot be read ({getattr(error, 'strerror', '') or error})")
            raise
        return content.removeprefix(b"\xef\xbb\xbf")


def read_obj_or_ply(path: Path) -> Mesh:
    companions = _Companions(path)
    try:
        content = io.BytesIO(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
        scene = trimesh.load_scene(content, path.suffix[1:].lower(), companions, process=False)
        if companions.problems:
            raise ValueError(companions.problems[0])
        parts = [part for part in scene.geometry.values() if isinstance(part, trimesh.Trimesh)]
        if not 0 < sum(len(part.faces) for part in parts) <= MAX_TRIANGLES:
            raise ValueError(f"it must have 1 to {MAX_TRIANGLES:,} triangles")
        textures: dict[int, Texture] = {}
        return Mesh([_surface(path, part, textures) for part in parts])
    except (ValueError, LookupError, TypeError, OSError) as error:
        raise UserError(f"Cannot use the scene {path}: {error}.") from error


def _surface(path: Path, part: Any, textures: dict[int, Texture]) -> Surface:
    corners_T33, visual = np.asarray(part.vertices, np.float32)[part.faces], part.visual
    if not np.isfinite(corners_T33).all():
        raise ValueError("a vertex is not a finite number")
    uv_T32, white = np.zeros((len(corners_T33), 3, 2), np.float32), plain_texture((255, 255, 255))
    if visual.kind == "vertex":
        return Surface(corners_T33, uv_T32, white, np.asarray(visual.vertex_colors)[part.faces, :3])
    if visual.kind == "face":
        return Surface(corners_T33, uv_T32, white, np.asarray(visual.face_colors)[:, None, :3].repeat(3, 1))
    image = getattr(getattr(visual, "material", None), "image", None)
    # Without a material, trimesh makes up a small grey image, which no file backs.
    if image is not None and image.format:
        if visual.uv is None:
            raise ValueError("a textured part has no texture coordinates")

        def decode() -> Image.Image:
            try:
                return Image.open(image.fp).convert("RGB")
            except (OSError, SyntaxError) as error:
                raise UserError(f"Cannot use the scene {path}: {image.info.get('file_path')} is damaged.") from error

        texture = textures.setdefault(id(image), Texture(EncodedImage(image.size, decode)))
        # OBJ's v runs up from the image's bottom row.
        return Surface(corners_T33, (np.asarray(visual.uv) * (1, -1) + (0, 1)).astype(np.float32)[part.faces], texture)
    if visual.kind != "texture" or image is not None:
        raise ValueError("a part of it has no texture, material or vertex colours")
    return Surface(corners_T33, uv_T32, plain_texture(tuple(visual.material.diffuse[:3].tolist())))
