"""A room with four coloured walls, written in the ways that exporters write scenes."""

import base64
import io
import json
import struct

import numpy as np
from PIL import Image

from habitat_sdb.cli.main import main

# North, east, south and west, which views 12, 15, 18 and 21 face.
COLOURS = np.array([(220, 30, 30), (30, 200, 30), (30, 30, 220), (230, 220, 30)])
_NORTH = np.array([[-2, 2, -1.5], [2, 2, -1.5], [2, 2, 1.5], [-2, 2, 1.5]])
_QUARTER_TURN = np.array([[0, -1, 0], [1, 0, 0], [0, 0, 1]])
WALLS = np.array([_NORTH @ np.linalg.matrix_power(_QUARTER_TURN, turns) for turns in range(4)], np.float32)
# Of a wall's corners, with v running down as in glTF.
UV = np.array([[0, 1], [1, 1], [1, 0], [0, 0]], np.float32)
QUAD = np.array([0, 1, 2, 0, 2, 3], np.uint16)


def views(path, *options, at=(0, 0, 0)):
    out = path.parent / "views.npy"
    assert main(list(map(str, ["render", path, "--at", *at, "--size", 32, "--out", out, *options]))) == 0
    return np.load(out).astype(int)


def assert_walls(path, *options, expected=COLOURS):
    np.testing.assert_allclose(views(path, *options)[12:24:3, 16, 16], expected, atol=3)


def encoded(pixels, kind="PNG"):
    """Returns an image file in which each of these pixels is an 8 x 8 block."""
    file = io.BytesIO()
    Image.fromarray(np.array(pixels, np.uint8).repeat(8, 0).repeat(8, 1)).save(file, kind, lossless=True)
    return file.getvalue()


class Gltf:
    """A glTF document as plain JSON, with one mesh and one buffer."""

    def __init__(self):
        self.primitives = []
        self.blob = b""
        self.json = {"asset": {"version": "2.0"}, "scenes": [{"nodes": [0]}], "nodes": [{"mesh": 0}]}
        self.json["meshes"] = [{"primitives": self.primitives}]

    def add(self, kind, **item):
        self.json.setdefault(kind, []).append(item)
        return len(self.json[kind]) - 1

    def view(self, content):
        start = len(self.blob)
        self.blob += content + bytes(-len(content) % 4)
        return self.add("bufferViews", buffer=0, byteOffset=start, byteLength=len(content))

    def accessor(self, values, **settings):
        component = {"uint8": 5121, "uint16": 5123, "float32": 5126}[values.dtype.name]
        kind = "SCALAR" if values.ndim == 1 else f"VEC{values.shape[1]}"
        view = self.view(values.tobytes())
        return self.add("accessors", bufferView=view, componentType=component, count=len(values), type=kind, **settings)

    def texture(self, pixels, kind="PNG"):
        return {"index": self.add("textures", source=self.add("images", bufferView=self.view(encoded(pixels, kind))))}

    def quad(self, corners, pixels=None, factor=(1, 1, 1, 1), **material):
        colour = {"baseColorFactor": list(factor)} | ({"baseColorTexture": self.texture(pixels)} if pixels else {})
        attributes = {"POSITION": self.accessor(np.float32(corners)), "TEXCOORD_0": self.accessor(UV)}
        material = self.add("materials", pbrMetallicRoughness=colour, **material)
        self.primitives.append({"attributes": attributes, "indices": self.accessor(QUAD), "material": material})
        return self.primitives[-1]

    def save(self, path, uri=None):
        """A .gltf file's buffer is at `uri`, or else in a data URI."""
        buffer = {"byteLength": len(self.blob)}
        self.json["buffers"] = [buffer, *self.json.get("buffers", [])[1:]]
        if path.suffix == ".gltf":
            buffer["uri"] = uri or "data:application/octet-stream;base64," + base64.b64encode(self.blob).decode()
            path.write_text(json.dumps(self.json))
            return path
        text = json.dumps(self.json).encode()
        text += b" " * (-len(text) % 4)
        chunks = (
            struct.pack("<I4s", len(text), b"JSON") + text + struct.pack("<I4s", len(self.blob), b"BIN") + self.blob
        )
        path.write_bytes(struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks)
        return path


def gltf_room(walls=WALLS, **material):
    room = Gltf()
    for corners, colour in zip(walls, COLOURS, strict=True):
        room.quad(corners, [[colour]], **material)
    return room
