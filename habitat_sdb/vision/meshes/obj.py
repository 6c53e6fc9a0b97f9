"""Reads Wavefront OBJ files and their MTL material libraries. Shapes: V vertices, F faces, C corners, T triangles."""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageChops

from habitat_sdb.common import disk_cache
from habitat_sdb.data.mesh import GL_CLAMP_TO_EDGE, GL_REPEAT, EncodedImage, Surface, Texture, plain_texture
from habitat_sdb.vision.meshes.companions import UNCOLOURED, decode_name, encoded_image, find_companion
from habitat_sdb.vision.meshes.polygons import gather, group_by, triangulate

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# An option before a texture's name takes up to three numbers, or else one word.
_MAP_OPTION = re.compile(rf"-([a-z]+)((?:\s+{_NUMBER}(?=\s)){{1,3}}|\s+\S+)\s+")
_LARGE_FILE_BYTES = 1 << 20


class _TextureMap(NamedTuple):
    file: Path
    scale: tuple[float, ...]
    offset: tuple[float, ...]
    wrap: int


@dataclass
class _Material:
    colour: tuple[int, ...] | None = None
    opacity: float | None = None
    colour_map: _TextureMap | None = None
    opacity_map: _TextureMap | None = None


class _Geometry(NamedTuple):
    position_V3: np.ndarray
    colour_V3: np.ndarray | None
    uv_V2: np.ndarray
    size_F: np.ndarray
    material_F: np.ndarray  # -1 for none
    vertex_C: np.ndarray
    uv_index_C: np.ndarray  # -1 for none


def companion_files(path: Path) -> Iterator[Path]:
    libraries = [find_companion(path, name) for name in _remembered_library_names(path)]
    yield from libraries
    for material in _read_materials(path, libraries).values():
        yield from (texture_map.file for texture_map in (material.colour_map, material.opacity_map) if texture_map)


def read(path: Path) -> Iterator[Surface]:
    text = _read_text(path)
    materials = _read_materials(path, [find_companion(path, name) for name in _library_names(text)])
    geometry = _parse(text, list(materials))
    position_C3 = gather(geometry.position_V3, geometry.vertex_C)
    corner_T3, face_T = triangulate(position_C3, geometry.size_F)
    mapped_T = (geometry.uv_index_C[corner_T3] >= 0).all(1)
    listed = [_Material(), *materials.values()]
    open_texture = cache(lambda *settings: _texture(path, *settings))
    # A surface's triangles have one material, and either all or none have texture coordinates.
    for key, triangles in group_by(2 * (geometry.material_F[face_T] + 1) + mapped_T).items():
        index, mapped = divmod(key, 2)
        material = listed[index]
        corners = corner_T3[triangles]
        opacity = 1.0 if material.opacity is None else material.opacity
        texture_map = material.colour_map or material.opacity_map
        if texture_map and mapped:
            uv_T32 = gather(geometry.uv_V2, geometry.uv_index_C[corners]) * texture_map.scale + texture_map.offset
            # OBJ's v runs up from the image's bottom row.
            uv_T32[..., 1] = 1 - uv_T32[..., 1]
            colour = None if material.colour_map else material.colour
            texture = open_texture(material.colour_map, material.opacity_map, colour, opacity)
            yield Surface(position_C3[corners], uv_T32.astype(np.float32), texture)
            continue
        uv_T32 = np.zeros((len(corners), 3, 2), np.float32)
        alpha = round(255 * opacity)
        if geometry.colour_V3 is not None:
            colours_T33 = geometry.colour_V3[geometry.vertex_C[corners]]
            yield Surface(position_C3[corners], uv_T32, plain_texture((255, 255, 255, alpha)), colours_T33)
        elif material.colour is None and alpha == 255:
            yield Surface(position_C3[corners], uv_T32, UNCOLOURED)
        else:
            yield Surface(position_C3[corners], uv_T32, plain_texture((*(material.colour or (255, 255, 255)), alpha)))


def _read_text(path: Path) -> bytes:
    """Returns the file's lines without comments or continuations, each after a line feed."""
    text = path.read_bytes()
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = text.decode("utf-16").encode()
    text = b"\n" + text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    # Names such as `Material #25` are no comments.
    return re.sub(rb"#(?:[ \t].*|(?=\n))", b"", text).replace(b"\\\n", b" ")


def _library_names(text: bytes) -> list[str]:
    """Returns the MTL files' names. One line may have several, or one with spaces."""
    lines = dict.fromkeys(match[1] for match in _statements(text, b"mtllib"))
    return [name for line in lines for name in re.split(r"(?i)(?<=\.mtl)\s+", decode_name(line)) if name]


def _remembered_library_names(path: Path) -> list[str]:
    """Returns the MTL files' names. A large file's are cached, since every run asks for every house's as it starts."""
    stat = path.stat()
    if stat.st_size < _LARGE_FILE_BYTES:
        return _library_names(_read_text(path))
    entry = "mtllib", disk_cache.digest(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    names = disk_cache.read_checked(entry)
    if names is None:
        names = json.dumps(_library_names(_read_text(path))).encode()
        disk_cache.write_checked(entry, names)
    return json.loads(names)


def _statements(text: bytes, keyword: bytes) -> Iterator[re.Match[bytes]]:
    # A pattern that starts with the word is many times faster than one that starts with the line.
    for match in re.finditer(keyword + rb"\b(.*)", text):
        if not text[text.rfind(b"\n", 0, match.start()) : match.start()].strip():
            yield match


def _parse(text: bytes, material_names: list[str]) -> _Geometry:
    import tinyobjloader

    # The parser reads only the first word of a name, in one encoding, so it is given numbers instead.
    number_of = {name: number for number, name in enumerate(material_names)}
    pieces = [b"mtllib numbered"]
    end = 0
    for match in _statements(text, b"usemtl"):
        pieces += [text[end : match.start()], b"usemtl %d" % number_of.get(decode_name(match[1]), -1)]
        end = match.end()
    if not end and len(material_names) == 1:
        pieces.append(b"\nusemtl 0")
    library = "".join(f"newmtl {number}\n" for number in range(len(material_names)))
    reader = tinyobjloader.ObjReader()
    config = tinyobjloader.ObjReaderConfig()
    # It would split a concave quadrilateral along the wrong diagonal.
    config.triangulate = False
    text = re.sub(rb"#.*", b"", b"".join([*pieces, text[end:]]))
    if not reader.ParseFromString(text, library, config):
        raise ValueError(reader.Error().strip().splitlines()[0])
    attributes = reader.GetAttrib()
    meshes = [shape.mesh for shape in reader.GetShapes()]
    index_C3 = np.concatenate([np.empty(0, int), *(mesh.numpy_indices() for mesh in meshes)]).reshape(-1, 3)
    # Vertices without a colour are given white. Colours run to 1 or, from some exporters, to 255.
    colour_V3 = attributes.numpy_colors().reshape(-1, 3)
    full_scale = 255 if colour_V3.max(initial=0) > 2 else 1
    return _Geometry(
        position_V3=attributes.numpy_vertices().reshape(-1, 3).astype(np.float32),
        colour_V3=None if (colour_V3 == 1).all() else (255 * (colour_V3 / full_scale).clip(0, 1)).round().astype("u1"),
        uv_V2=attributes.numpy_texcoords().reshape(-1, 2),
        # `numpy_num_face_vertices` misreads its own array.
        size_F=np.array([size for mesh in meshes for size in mesh.num_face_vertices], int),
        material_F=np.concatenate([np.empty(0, int), *(mesh.numpy_material_ids() for mesh in meshes)]),
        vertex_C=index_C3[:, 0],
        uv_index_C=index_C3[:, 2],
    )


def _read_materials(path: Path, libraries: list[Path]) -> dict[str, _Material]:
    """Reads what an unlit renderer needs. tinyobjloader's binding does not give a texture's options."""
    materials: dict[str, _Material] = {}
    for library in libraries:
        material = _Material()
        for line in _read_text(library).splitlines():
            keyword, value = [*decode_name(line).split(None, 1), "", ""][:2]
            numbers = [min(max(float(number), 0), 1) for number in re.findall(_NUMBER, value.replace(",", "."))]
            match keyword.lower():
                case "newmtl":
                    material = materials[value] = _Material()
                case "kd" if numbers:
                    material.colour = tuple(round(255 * level) for level in (numbers * 3)[:3])
                case "d" if numbers:
                    material.opacity = numbers[0]
                # MeshLab writes `Tr 1` for an opaque material, where other programs mean a clear one.
                case "tr" if numbers and numbers[0] < 1 and material.opacity is None:
                    material.opacity = 1 - numbers[0]
                case "map_kd" if value:
                    material.colour_map = _read_map(path, library, value)
                case "map_d" if value:
                    material.opacity_map = _read_map(path, library, value)
    return materials


def _read_map(path: Path, library: Path, statement: str) -> _TextureMap:
    options = {}
    while option := _MAP_OPTION.match(statement):
        options[option[1]] = option[2].split()
        statement = statement[option.end() :]
    return _TextureMap(
        file=find_companion(path, statement, library),
        scale=tuple(map(float, [*options.get("s", []), 1, 1][:2])),
        offset=tuple(map(float, [*options.get("o", []), 0, 0][:2])),
        wrap=GL_CLAMP_TO_EDGE if options.get("clamp") == ["on"] else GL_REPEAT,
    )


def _texture(
    path: Path,
    colour_map: _TextureMap | None,
    opacity_map: _TextureMap | None,
    colour: tuple[int, ...] | None,
    opacity: float,
) -> Texture:
    """Returns a material's texture, which has at least one of the two maps."""
    colours = colour_map and encoded_image(path, colour_map.file.name, colour_map.file.read_bytes())
    mask = opacity_map and encoded_image(path, opacity_map.file.name, opacity_map.file.read_bytes(), "RGBA")
    wrap = next(filter(None, (colour_map, opacity_map))).wrap
    if colours and not mask and opacity == 1:
        return Texture(colours, wrap, wrap)
    size = max(image.size for image in (colours, mask) if image)

    def decode() -> Image.Image:
        image = colours.decode().resize(size) if colours else Image.new("RGB", size, colour or "white")
        alpha = Image.new("L", size, round(255 * opacity))
        if mask:
            # An opacity map is its alpha channel if it uses one or is the colour map, and otherwise its grey level.
            levels = mask.decode().resize(size)
            is_colour_map = colour_map and opacity_map and colour_map.file == opacity_map.file
            has_alpha = is_colour_map or levels.getchannel("A").getextrema() != (255, 255)
            alpha = ImageChops.multiply(alpha, levels.getchannel("A") if has_alpha else levels.convert("L"))
        image.putalpha(alpha)
        return image

    return Texture(EncodedImage(size, decode), wrap, wrap, "blend")
