"""Writes a mesh as a Z-up .glb, the way Matterport3D's Habitat release is stored."""

import io
from pathlib import Path

import numpy as np
import pygltflib as gl

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import write_bytes
from habitat_sdb.data.mesh import GENERATOR, Surface, Texture

# The format counts a file's bytes in 32 bits, and some are needed for its JSON.
_MAX_BYTES = 4_000_000_000
# PNG takes ten times as long to write, and gains nothing for a photograph.
_PHOTOGRAPH_PIXELS = 512 * 512
_PHOTOGRAPH_QUALITY = {"quality": 95, "subsampling": 0}


def write_glb(path: Path, surfaces: list[Surface], image_format: str | None = None, generator: str = GENERATOR) -> None:
    """Unless `image_format` is given, opaque textures larger than 512 x 512 are stored as JPEG, and the rest as PNG."""
    writer = _Writer(path, generator, image_format)
    writer.document.meshes = [gl.Mesh(primitives=[writer.primitive(surface) for surface in surfaces])]
    writer.document.buffers = [gl.Buffer(byteLength=len(writer.blob))]
    writer.document.set_binary_blob(bytes(writer.blob))
    write_bytes(path, b"".join(writer.document.save_to_bytes()))


class _Writer:
    def __init__(self, path: Path, generator: str, image_format: str | None) -> None:
        asset = gl.Asset(generator=generator)
        self.document = gl.GLTF2(asset=asset, scene=0, scenes=[gl.Scene(nodes=[0])], nodes=[gl.Node(mesh=0)])
        self.blob = bytearray()
        self._path = path
        self._image_format = image_format
        self._textures: dict[int, int] = {}

    def primitive(self, surface: Surface) -> gl.Primitive:
        texture = gl.TextureInfo(index=self._texture(surface.texture))
        material = gl.Material(
            pbrMetallicRoughness=gl.PbrMetallicRoughness(baseColorTexture=texture, metallicFactor=0),
            alphaMode=surface.texture.alpha_mode.upper(),
            alphaCutoff=None,
            doubleSided=surface.double_sided,
        )
        self.document.materials.append(material)

        columns = [surface.corners_T33, surface.uv_T32]
        if surface.colours_T33 is not None:
            columns.append(surface.colours_T33 / np.float32(255))
        vertices = np.concatenate(columns, -1, dtype="<f4").reshape(3 * len(surface.corners_T33), -1)
        rows = vertices.view(f"V{vertices[0].nbytes}").ravel()
        _, first, indices = np.unique(rows, return_index=True, return_inverse=True)
        attributes = gl.Attributes(
            POSITION=self._accessor(vertices[first, :3], gl.VEC3, gl.FLOAT),
            TEXCOORD_0=self._accessor(vertices[first, 3:5], gl.VEC2, gl.FLOAT),
        )
        if surface.colours_T33 is not None:
            attributes.COLOR_0 = self._accessor(vertices[first, 5:], gl.VEC3, gl.FLOAT)
        indices_accessor = self._accessor(indices.reshape(-1, 1).astype("<u4"), gl.SCALAR, gl.UNSIGNED_INT)
        return gl.Primitive(attributes=attributes, indices=indices_accessor, material=len(self.document.materials) - 1)

    def _texture(self, texture: Texture) -> int:
        if id(texture) not in self._textures:
            index = len(self._textures)
            self._textures[id(texture)] = index
            image = texture.decoded()
            is_photograph = texture.alpha_mode == "opaque" and image.width * image.height > _PHOTOGRAPH_PIXELS
            image_format = self._image_format or ("jpeg" if is_photograph else "png")
            encoded = io.BytesIO()
            image.save(encoded, image_format, **({} if self._image_format else _PHOTOGRAPH_QUALITY))
            view = self._view(encoded.getvalue())
            self.document.images.append(gl.Image(bufferView=view, mimeType=f"image/{image_format}"))
            self.document.samplers.append(
                gl.Sampler(
                    magFilter=gl.LINEAR, minFilter=gl.LINEAR_MIPMAP_LINEAR, wrapS=texture.wrap_u, wrapT=texture.wrap_v
                )
            )
            self.document.textures.append(gl.Texture(sampler=index, source=index))
        return self._textures[id(texture)]

    def _accessor(self, values: np.ndarray, kind: str, component: int) -> int:
        view = self._view(values.tobytes())
        accessor = gl.Accessor(bufferView=view, componentType=component, count=len(values), type=kind)
        accessor.min = values.min(0).tolist()
        accessor.max = values.max(0).tolist()
        self.document.accessors.append(accessor)
        return len(self.document.accessors) - 1

    def _view(self, content: bytes) -> int:
        if len(self.blob) + len(content) > _MAX_BYTES:
            raise UserError(f"{self._path} would pass a .glb's limit of 4 GB. Simplify the mesh or its textures.")
        self.document.bufferViews.append(gl.BufferView(buffer=0, byteOffset=len(self.blob), byteLength=len(content)))
        self.blob.extend(content + bytes(-len(content) % 4))
        return len(self.document.bufferViews) - 1
