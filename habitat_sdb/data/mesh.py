"""A textured triangle mesh, as read from or written to a file. Shapes: T triangles."""

from typing import NamedTuple

import numpy as np
from PIL import Image

GL_REPEAT = 10497
GENERATOR = "habitat-sdb"


class Texture(NamedTuple):
    image: Image.Image  # RGB, top row first
    wrap_u: int = GL_REPEAT
    wrap_v: int = GL_REPEAT


class Surface(NamedTuple):
    """Triangles that share a texture: Z-up metres, counter-clockwise seen from the front."""

    corners_T33: np.ndarray
    uv_T32: np.ndarray
    texture: Texture


class Mesh(NamedTuple):
    surfaces: list[Surface]
    generated: bool = False
