"""Finds the files that a scene names, and opens its images."""

import binascii
import struct
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import TypeVar

import numpy as np
from PIL import Image

from habitat_sdb.common.errors import UserError
from habitat_sdb.data.mesh import EncodedImage, Texture, open_image

T = TypeVar("T")

# Marks a surface for which the file gives no colour at all.
UNCOLOURED = Texture(Image.new("RGB", (1, 1), "white"))
_BASIS_SIGNATURES = (b"sB", b"\xabKTX 20")


def decode_name(name: bytes) -> str:
    """Decodes a material's or a file's name. OBJ and PLY state no encoding, and Windows programs write Latin-1."""
    try:
        return name.strip().decode()
    except UnicodeDecodeError:
        return name.strip().decode("latin-1")


def find_companion(scene: Path, name: str, named_in: Path | None = None) -> Path:
    """Returns a file that the scene, or its material library `named_in`, names. It must be in the scene's folder."""
    written = PureWindowsPath(name.strip('"'))
    # An absolute path is of the exporter's machine, so the file is sought under each of that path's endings.
    endings = [written.parts[start:] for start in range(1, len(written.parts))] if written.anchor else [written.parts]
    folders = dict.fromkeys([(named_in or scene).parent, scene.parent])
    # A scene that is itself a link may keep its companions where it leads.
    allowed = scene.parent.resolve(), scene.resolve().parent
    problem = "no such file"
    for folder in folders:
        for parts in endings:
            path = _follow(folder, parts)
            if not any(map(path.resolve().is_relative_to, allowed)):
                problem = "it is not in the scene's folder"
            elif path.is_file():
                return path
    raise ValueError(f"it needs {name}, which cannot be read ({problem})")


def _follow(folder: Path, parts: tuple[str, ...]) -> Path:
    """Joins the parts to the folder. Where only the case differs, it is ignored, as on Windows and macOS."""
    for part in parts:
        if folder.is_dir() and not (folder / part).exists():
            alike = [path.name for path in folder.iterdir() if path.name.lower() == part.lower()]
            part = alike[0] if len(alike) == 1 else part
        folder = folder / part
    return folder


def encoded_image(scene: Path, name: str, content: bytes | memoryview, mode: str = "RGB") -> EncodedImage:
    """Reads an image's size now and its pixels later. If either fails, the error names the image and the scene."""
    is_basis = bytes(content[:8]).startswith(_BASIS_SIGNATURES)

    def checked(read: Callable[[bytes], T]) -> T:
        try:
            return read(bytes(content))
        except Image.DecompressionBombError as error:
            raise UserError(f"Cannot use the scene {scene}: {name} has too many pixels. Make it smaller.") from error
        except (ValueError, OSError, SyntaxError, struct.error) as error:
            problem = f"{name} cannot be read: it is damaged, or not PNG, JPEG, WebP, BMP, TIFF, TGA or Basis"
            raise UserError(f"Cannot use the scene {scene}: {problem}.") from error

    def decode(content: bytes) -> Image.Image:
        image = _decode_basis(content) if is_basis else open_image(content)
        if image.mode.startswith("I"):
            # Pillow would clip 16-bit greys rather than scale them.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return (image.convert("RGBA") if image.mode == "P" else image).convert(mode)

    size = checked(_basis_size if is_basis else lambda content: open_image(content).size)
    return EncodedImage(size, lambda: checked(decode))


def _basis_size(content: bytes) -> tuple[int, int]:
    import opengl_basisu

    texture = opengl_basisu.open(content)
    return texture.width, texture.height


def _decode_basis(content: bytes) -> Image.Image:
    import opengl_basisu

    texture = opengl_basisu.open(content)
    # The transcoder turns damaged blocks into wrong colours without a word, but a .basis header has a checksum.
    if texture.container == "basis":
        header_size, data_size, checksum = struct.unpack_from("<4xH2xIH", content)
        if binascii.crc_hqx(content[header_size:][:data_size], 0xFFFF) ^ 0xFFFF != checksum:
            raise ValueError("wrong checksum")
    image = Image.fromarray(texture.transcode("rgba8").data)
    return image.transpose(Image.Transpose.FLIP_TOP_BOTTOM) if texture.y_flipped else image
