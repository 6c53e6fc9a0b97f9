"""Reads PLY meshes, text or binary. Shapes: V vertices, F faces, C corners, T triangles.

The table is parsed here since plyfile is under the GPL, and trimesh reads neither faces of mixed sizes nor `texnumber`.
"""

import codecs
import re
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from habitat_sdb.data.mesh import Surface, Texture, plain_texture
from habitat_sdb.vision.meshes.companions import UNCOLOURED, decode_name, encoded_image, find_companion
from habitat_sdb.vision.meshes.polygons import gather, group_by, triangulate

_TYPES = {
    **{"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"},
    **{"int8": "i1", "uint8": "u1", "int16": "i2", "uint16": "u2", "int32": "i4", "uint32": "u4"},
    **{"float": "f4", "float32": "f4", "double": "f8", "float64": "f8"},
}
_BYTE_ORDERS = {"binary_little_endian": "<", "binary_big_endian": ">", "ascii": "="}
_COLOUR_NAMES = ("red", "green", "blue"), ("diffuse_red", "diffuse_green", "diffuse_blue"), ("r", "g", "b")
_UV_NAMES = ("s", "t"), ("u", "v"), ("texture_u", "texture_v"), ("texture_s", "texture_t")
_MAX_HEADER_BYTES = 1 << 20
_TRUNCATED = "it is truncated, or has fewer rows than its header says. Copy it again"


class _Property(NamedTuple):
    name: str
    dtype: np.dtype
    length_dtype: np.dtype | None  # only a list has one


class _Element(NamedTuple):
    name: str
    rows: int
    properties: list[_Property]


class _Header(NamedTuple):
    is_text: bool
    elements: list[_Element]
    texture_names: list[str]


class _Column(NamedTuple):
    values: np.ndarray  # every row's, end to end
    lengths: np.ndarray


_Table = dict[str, _Column]


def companion_files(path: Path) -> list[Path]:
    with path.open("rb") as file:
        return [find_companion(path, name) for name in _read_header(file).texture_names]


def read(path: Path) -> Iterator[Surface]:
    with path.open("rb") as file:
        header = _read_header(file)
        tables = _read_tables(header, file.read())
    vertices = tables.get("vertex", {})
    faces = tables.get("face") or _strips_as_faces(tables.get("tristrips", {}))
    indices = faces.get("vertex_indices") or faces.get("vertex_index")
    position_V3 = _stacked(vertices, ("x", "y", "z"))
    if indices is None or position_V3 is None:
        return
    vertex_C = indices.values.astype(int)
    position_C3 = gather(position_V3.astype(np.float32), vertex_C)
    corner_T3, face_T = triangulate(position_C3, indices.lengths)
    corners_T33 = position_C3[corner_T3]

    untextured = Surface(corners_T33, np.zeros((len(face_T), 3, 2), np.float32), UNCOLOURED)
    for table, row_T3 in ((faces, face_T[:, None].repeat(3, 1)), (vertices, vertex_C[corner_T3])):
        colours = _colours(table)
        # MeshLab fills the colours that a mesh does not use with one value.
        if colours is not None and (untextured.colours_T33 is None or (colours != colours[:1]).any()):
            untextured = untextured._replace(texture=plain_texture((255, 255, 255)), colours_T33=colours[row_T3])
    uv_C2, mapped_F = _texture_coordinates(vertices, faces, vertex_C, indices.lengths)
    textures = [
        Texture(encoded_image(path, name, find_companion(path, name).read_bytes())) for name in header.texture_names
    ]
    number_F = faces["texnumber"].values.astype(int) if "texnumber" in faces else 0
    number_T = np.where(mapped_F & bool(textures), number_F, -1)[face_T]
    for number, triangles in group_by(number_T).items():
        if number >= len(textures):
            raise ValueError(f"a face has texnumber {number}, but its header names {len(textures)} TextureFile")
        if number >= 0:
            yield Surface(corners_T33[triangles], uv_C2[corner_T3[triangles]], textures[number])
        else:
            colours_T33 = None if untextured.colours_T33 is None else untextured.colours_T33[triangles]
            yield Surface(corners_T33[triangles], untextured.uv_T32[triangles], untextured.texture, colours_T33)


def _stacked(table: _Table, *choices: tuple[str, ...]) -> np.ndarray | None:
    """Returns the first set of columns that the table has in full, side by side."""
    for names in choices:
        if table.keys() >= set(names):
            return np.stack([table[name].values for name in names], 1)
    return None


def _colours(table: _Table) -> np.ndarray | None:
    colours = _stacked(table, *_COLOUR_NAMES)
    if colours is None:
        return None
    full_scale = 65535 if colours.dtype == np.uint16 else 1 if colours.dtype.kind == "f" else 255
    # Some exporters write levels up to 255 in a type that has another range.
    if 2 < colours.max(initial=0) <= 255:
        full_scale = 255
    return (colours * (255 / full_scale)).round().clip(0, 255).astype(np.uint8)


def _texture_coordinates(
    vertices: _Table, faces: _Table, vertex_C: np.ndarray, size_F: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each corner's u and v, and which faces have them."""
    uv_C2 = np.zeros((len(vertex_C), 2), np.float32)
    uv_V2 = _stacked(vertices, *_UV_NAMES)
    mapped_F = np.full(len(size_F), uv_V2 is not None)
    if "texcoord" in faces:
        values, length_F = faces["texcoord"]
        mapped_F = length_F == 2 * size_F
        uv_C2[mapped_F.repeat(size_F)] = values[mapped_F.repeat(length_F)].reshape(-1, 2)
    elif uv_V2 is not None:
        uv_C2[:] = uv_V2[vertex_C]
    # PLY's v runs up from the image's bottom row.
    uv_C2[:, 1] = 1 - uv_C2[:, 1]
    return uv_C2, mapped_F


def _strips_as_faces(strips: _Table) -> _Table:
    """Turns triangle strips, which -1 or the end of a row restarts, into a table of triangles."""
    if "vertex_indices" not in strips:
        return {}
    values, lengths = strips["vertex_indices"]
    vertex = np.insert(values.astype(int), lengths.cumsum() - lengths, -1)
    place = np.arange(len(vertex))
    since_restart = place - np.maximum.accumulate(np.where(vertex < 0, place, 0))
    last_T = place[since_restart >= 3]
    order_T3 = np.where(since_restart[last_T, None] % 2, (-2, -1, 0), (-1, -2, 0))
    return {"vertex_indices": _Column(vertex[last_T[:, None] + order_T3].ravel(), np.full(len(last_T), 3))}


def _read_header(file: BinaryIO) -> _Header:
    """Reads the header, and leaves the file at the first row."""
    start = file.read(_MAX_HEADER_BYTES)
    if start.removeprefix(codecs.BOM_UTF8)[:3].lower() != b"ply":
        raise ValueError("it is not a PLY file")
    # Binary rows may begin with a line feed, so the header's own line ending says where they start.
    end = re.search(rb"(\r\n|\r|\n)[ \t]*end_header[ \t]*(?:\1|\r?\n|$)", start)
    if not end:
        raise ValueError(_TRUNCATED)
    file.seek(end.end())
    encoding = "ascii"
    elements: list[_Element] = []
    texture_names = []

    def dtype(name: str) -> np.dtype:
        return np.dtype(_BYTE_ORDERS[encoding] + _TYPES[name])

    for line in map(decode_name, start[: end.start()].splitlines()):
        match line.split():
            case ["format", name, _]:
                encoding = name
            case ["comment", keyword, _, *_] if keyword.lower() == "texturefile":
                texture_names.append(line.split(None, 2)[2])
            case ["element", name, rows] if rows.isdigit():
                elements.append(_Element(name, int(rows), []))
            case ["property", "list", length_type, value_type, name]:
                elements[-1].properties.append(_Property(name, dtype(value_type), dtype(length_type)))
            case ["property", value_type, name]:
                elements[-1].properties.append(_Property(name, dtype(value_type), None))
    return _Header(encoding == "ascii", elements, texture_names)


def _read_tables(header: _Header, body: bytes) -> dict[str, _Table]:
    """Returns each element's columns. Text is first made into a binary body in which every number is a double."""
    if header.is_text:
        with warnings.catch_warnings():
            # NumPy 1 stops at a word that is no number, and only warns. The body is then too short.
            warnings.simplefilter("ignore", DeprecationWarning)
            body = np.fromstring(body, sep=" ").tobytes()
    tables = {}
    start = 0
    for name, rows, declared in header.elements:
        if not rows or not declared:
            continue
        double = np.dtype(float)
        as_text = [_Property(p.name, double, None if p.length_dtype is None else double) for p in declared]
        columns, start = _read_columns(body, start, rows, as_text if header.is_text else declared)
        tables[name] = {
            p.name: _Column(values.astype(p.dtype.newbyteorder("=")), lengths)
            for p, (values, lengths) in zip(declared, columns, strict=True)
        }
    return tables


def _read_columns(body: bytes, start: int, rows: int, properties: list[_Property]) -> tuple[list[_Column], int]:
    """Returns an element's columns, and where it ends."""
    if rows > len(body) - start:
        raise ValueError(_TRUNCATED)
    # Most files' rows are all laid out like the first, and need no walk from one to the next.
    lengths, end = _walk(body, start, 1, properties)
    fields: list[tuple] = []
    for index, (_, dtype, length_dtype) in enumerate(properties):
        if length_dtype is not None:
            fields.append((f"length{index}", length_dtype))
        fields.append((f"values{index}", dtype, (lengths[0, index],)))
    end = start + rows * (end - start)
    if end <= len(body):
        table = np.frombuffer(body, fields, rows, start)
        lists = [index for index, p in enumerate(properties) if p.length_dtype is not None]
        if all((table[f"length{index}"] == lengths[0, index]).all() for index in lists):
            return [
                _Column(table[f"values{index}"].ravel(), np.broadcast_to(length, rows))
                for index, length in enumerate(lengths[0])
            ], end

    lengths, end = _walk(body, start, rows, properties)
    prefixes = np.array([0 if p.length_dtype is None else p.length_dtype.itemsize for p in properties])
    sizes = lengths * [p.dtype.itemsize for p in properties]
    starts = start + (prefixes + sizes).cumsum().reshape(rows, -1) - sizes
    columns = []
    for p, first, length in zip(properties, starts.T, lengths.T, strict=True):
        within = np.arange(length.sum()) - (length.cumsum() - length).repeat(length)
        at_every_byte: np.ndarray = np.ndarray(len(body) - p.dtype.itemsize + 1, p.dtype, body, strides=(1,))
        columns.append(_Column(at_every_byte[first.repeat(length) + within * p.dtype.itemsize], length))
    return columns, end


def _walk(body: bytes, position: int, rows: int, properties: list[_Property]) -> tuple[np.ndarray, int]:
    """Steps through the rows. Returns the number of values of each property in each, and where they end."""
    steps = [
        (p.dtype.itemsize, None if p.length_dtype is None else struct.Struct(_struct_format(p.length_dtype)))
        for p in properties
    ]
    lengths = []
    for _ in range(rows):
        for value_size, prefix in steps:
            length = 1
            if prefix:
                if position + prefix.size > len(body):
                    raise ValueError(_TRUNCATED)
                length = max(int(prefix.unpack_from(body, position)[0]), 0)
                position += prefix.size
            position += length * value_size
            lengths.append(length)
        if position > len(body):
            raise ValueError(_TRUNCATED)
    return np.array(lengths).reshape(rows, -1), position


def _struct_format(dtype: np.dtype) -> str:
    return dtype.byteorder.replace("|", "=") + dtype.char
