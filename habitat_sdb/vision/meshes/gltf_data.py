"""A glTF 2.0 file's JSON, and the buffers, images and accessors that it refers to."""

import base64
import json
import struct
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote, unquote_to_bytes

import numpy as np

from habitat_sdb.data.mesh import MAX_TRIANGLES
from habitat_sdb.vision.meshes.companions import find_companion

Json = dict[str, Any]

DRACO = "KHR_draco_mesh_compression"
MESHOPT = ("EXT_meshopt_compression", "KHR_meshopt_compression")
_COMPONENTS = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5124: "<i4", 5125: "<u4", 5126: "<f4"}
_WIDTHS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4}
_VERSION_1 = "it is glTF 1.0; convert it to glTF 2.0"
_MAX_DECOMPRESSED_BYTES = 4 << 30


def extension(item: Json, *names: str) -> Json:
    """Returns the first of these extensions that the item has, or an empty one."""
    extensions = item.get("extensions") or {}
    return next((extensions[name] for name in names if name in extensions), {})


def read_json(file: BinaryIO) -> Json:
    """Returns the JSON of a .gltf or .glb file, and leaves the file at the binary chunk, if it has one."""
    size = file.seek(0, 2)
    file.seek(0)
    header = file.read(20)
    if header.startswith(b"glTF"):
        version, stated_size, json_size = struct.unpack_from("<4xIII", header.ljust(16))
        if version == 1:
            raise ValueError(_VERSION_1)
        if size < max(stated_size, 20 + json_size):
            raise ValueError(f"it is truncated: it ends after {size:,} bytes. Copy it again")
        text = file.read(json_size).rstrip(b"\0")
    else:
        text = header + file.read()
    try:
        document = json.loads(text.decode("utf-8-sig", "replace"))
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not a glTF file, or it is damaged ({error})") from error
    if str(document.get("asset", {}).get("version", "")).startswith("1") or isinstance(document.get("meshes"), dict):
        raise ValueError(_VERSION_1)
    return document


def named_file(path: Path, uri: str) -> Path:
    return find_companion(path, unquote(uri))


class GltfData:
    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            self.document = read_json(file)
            self._binary_chunk = memoryview(file.read())[8:]
        self._buffers: dict[int, memoryview] = {}
        self._views: dict[int, memoryview] = {}

    def item(self, kind: str, index: int) -> Json:
        items = self.document.get(kind, [])
        if not isinstance(index, int) or not 0 <= index < len(items):
            raise ValueError(f"it refers to {kind}[{index}], which it does not have")
        return items[index]

    def image(self, index: int) -> memoryview:
        image = self.item("images", index)
        return self._view(image["bufferView"]) if "bufferView" in image else self._read_uri(image["uri"])

    def accessor(self, index: int) -> np.ndarray:
        """Returns an accessor's values as rows. Normalised integers become fractions."""
        accessor = self.item("accessors", index)
        shape = accessor["count"], _WIDTHS[accessor["type"]]
        if shape[0] > 3 * MAX_TRIANGLES:
            raise ValueError(f"accessor {index} has more than the limit of {3 * MAX_TRIANGLES:,} rows")
        dtype = _COMPONENTS[accessor["componentType"]]
        values = self._array(accessor, shape, dtype) if "bufferView" in accessor else np.zeros(shape, dtype)
        if sparse := accessor.get("sparse"):
            rows = self._array(sparse["indices"], (sparse["count"], 1), _COMPONENTS[sparse["indices"]["componentType"]])
            values = values.copy()
            values[rows[:, 0]] = self._array(sparse["values"], (sparse["count"], shape[1]), dtype)
        return _normalised(values, accessor)

    def geometry(self, primitive: Json, names: list[str]) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
        """Returns those of the named attributes that a primitive has, and its indices if it has any."""
        accessors = {name: index for name, index in primitive["attributes"].items() if name in names}
        attributes = {}
        indices = None
        if draco := extension(primitive, DRACO):
            mesh = self._decode_draco(draco["bufferView"])
            indices = mesh.faces.ravel()
            for name in accessors.keys() & draco["attributes"].keys():
                values = mesh.get_attribute_by_unique_id(draco["attributes"][name])["data"]
                attributes[name] = _normalised(values, self.item("accessors", accessors.pop(name)))
        elif "indices" in primitive:
            indices = self.accessor(primitive["indices"])[:, 0]
        return attributes | {name: self.accessor(index) for name, index in accessors.items()}, indices

    def _array(self, place: Json, shape: tuple[int, int], dtype: str) -> np.ndarray:
        size = np.dtype(dtype).itemsize
        stride = self.item("bufferViews", place["bufferView"]).get("byteStride") or shape[1] * size
        content = self._view(place["bufferView"])
        start = place.get("byteOffset", 0)
        if min(start, stride) < 0 or start + (shape[0] - 1) * stride + shape[1] * size > len(content):
            raise ValueError(f"an accessor reaches outside bufferViews[{place['bufferView']}]")
        return np.ndarray(shape, dtype, content, start, (stride, size))

    def _view(self, index: int) -> memoryview:
        if index not in self._views:
            view = self.item("bufferViews", index)
            compressed = extension(view, *MESHOPT)
            place = compressed or view
            content = self._buffer(place["buffer"])[place.get("byteOffset", 0) :][: place["byteLength"]]
            self._views[index] = _decode_meshopt(content, compressed) if compressed else content
        return self._views[index]

    def _buffer(self, index: int) -> memoryview:
        if index not in self._buffers:
            buffer = self.item("buffers", index)
            self._buffers[index] = self._read_uri(buffer["uri"]) if buffer.get("uri") else self._binary_chunk
        return self._buffers[index]

    def _read_uri(self, uri: str) -> memoryview:
        if not uri.startswith("data:"):
            return memoryview(named_file(self.path, uri).read_bytes())
        kind, _, content = uri.partition(",")
        return memoryview(base64.b64decode(content + "==") if kind.endswith(";base64") else unquote_to_bytes(content))

    def _decode_draco(self, view: int) -> Any:
        import DracoPy

        try:
            return DracoPy.decode(bytes(self._view(view)))
        except DracoPy.FileTypeException as error:
            raise ValueError("its Draco geometry is damaged") from error


def _decode_meshopt(content: memoryview, settings: Json) -> memoryview:
    try:
        import meshopt
    except ImportError as error:
        raise ValueError("meshopt compression needs the package meshopt, and so Python 3.11 or later") from error
    count = settings["count"]
    stride = settings["byteStride"]
    if count * stride > _MAX_DECOMPRESSED_BYTES:
        raise ValueError("a compressed buffer would take more than the limit of 4 GiB")
    try:
        rows = meshopt.decode_gltf_buffer(bytes(content), count, stride, settings["mode"], settings.get("filter"))
    except (ValueError, RuntimeError) as error:
        raise ValueError("its meshopt geometry is damaged") from error
    return memoryview(rows.tobytes())


def _normalised(values: np.ndarray, accessor: Json) -> np.ndarray:
    if accessor.get("normalized") and values.dtype.kind in "iu":
        return np.maximum(values / np.iinfo(values.dtype).max, -1)
    return values
