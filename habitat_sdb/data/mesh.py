"""A textured triangle mesh, as read from or written to a file. Shapes: T triangles."""

import io
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

GL_REPEAT = 10497
GL_CLAMP_TO_EDGE = 33071
GL_MIRRORED_REPEAT = 33648
GENERATOR = "habitat-sdb"
MAX_TRIANGLES = 50_000_000
# For each upward axis that a file may have, the rotation that takes its points, as rows, to the Z-up frame.
TO_Z_UP = {"z": np.eye(3), "y": np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])}

AlphaMode = Literal["opaque", "mask", "blend"]


class EncodedImage(NamedTuple):
    """An image that is decoded when needed, so that a scan's hundred textures are never all in memory at full size."""

    size: tuple[int, int]
    decode: Callable[[], Image.Image]


class Texture(NamedTuple):
    """An image, top row first, and how it is applied. It is RGB if opaque, and otherwise RGBA."""

    image: Image.Image | EncodedImage
    wrap_u: int = GL_REPEAT
    wrap_v: int = GL_REPEAT
    alpha_mode: AlphaMode = "opaque"  # a mask's alpha is 0 or 255

    def decoded(self) -> Image.Image:
        return self.image.decode() if isinstance(self.image, EncodedImage) else self.image


class Surface(NamedTuple):
    """Triangles that share a texture: Z-up metres, counter-clockwise seen from the front."""

    corners_T33: np.ndarray
    uv_T32: np.ndarray
    texture: Texture
    colours_T33: np.ndarray | None = None  # each corner's RGB from 0 to 255, which multiplies the texture
    double_sided: bool = False


class Mesh(NamedTuple):
    surfaces: list[Surface]


def is_generated(path: Path) -> bool:
    """Returns whether we wrote this scene. Our files name their generator in the JSON that opens a .glb."""
    with path.open("rb") as file:
        header = file.read(20)
        return header[:4] == b"glTF" and f'"{GENERATOR}"'.encode() in file.read(int.from_bytes(header[12:16], "little"))


@cache
def plain_texture(colour: tuple[int, ...]) -> Texture:
    """Returns a texture of one colour, which is RGB or RGBA from 0 to 255."""
    if colour[3:] in ((), (255,)):
        return Texture(Image.new("RGB", (1, 1), colour[:3]))
    return Texture(Image.new("RGBA", (1, 1), colour), alpha_mode="blend" if colour[3] else "mask")


def open_image(content: bytes) -> Image.Image:
    """Opens plain image formats only, since Pillow would hand others, such as PostScript, to an interpreter."""
    return Image.open(io.BytesIO(content), formats=["JPEG", "PNG", "WEBP", "BMP", "TIFF", "TGA"])
