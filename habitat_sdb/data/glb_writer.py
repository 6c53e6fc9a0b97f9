"""Writes a mesh as a Z-up .glb, the way Matterport3D's Habitat release is stored."""

import io
from pathlib import Path

import numpy as np
import pygltflib as gl

from habitat_sdb.common.files import write_bytes
from habitat_sdb.data.mesh import GENERATOR, Surface


def write_glb(path: Path, surfaces: list[Surface], image_format: str = "png") -> None:
    document = gl.GLTF2(asset=gl.Asset(generator=GENERATOR), scene=0, scenes=[gl.Scene(nodes=[0])])
    blob = bytearray()

    def add_view(content: bytes) -> int:
        document.bufferViews.append(gl.BufferView(buffer=0, byteOffset=len(blob), byteLength=len(content)))
        blob.extend(content + bytes(-len(content) % 4))
        return len(document.bufferViews) - 1

    def add_accessor(values: np.ndarray, kind: str, component: int) -> int:
        accessor = gl.Accessor(
            bufferView=add_view(values.tobytes()), componentType=component, count=len(values), type=kind
        )
        accessor.min = values.min(0).tolist()
        accessor.max = values.max(0).tolist()
        document.accessors.append(accessor)
        return len(document.accessors) - 1

    primitives = []
    for index, (corners_T33, uv_T32, texture, *_) in enumerate(surfaces):
        encoded = io.BytesIO()
        texture.decoded().save(encoded, image_format)
        document.images.append(gl.Image(bufferView=add_view(encoded.getvalue()), mimeType=f"image/{image_format}"))
        document.samplers.append(
            gl.Sampler(
                magFilter=gl.LINEAR,
                minFilter=gl.LINEAR_MIPMAP_LINEAR,
                wrapS=texture.wrap_u,
                wrapT=texture.wrap_v,
            )
        )
        document.textures.append(gl.Texture(sampler=index, source=index))
        colour = gl.PbrMetallicRoughness(baseColorTexture=gl.TextureInfo(index=index), metallicFactor=0)
        document.materials.append(gl.Material(pbrMetallicRoughness=colour, alphaCutoff=None))

        vertices = np.concatenate([corners_T33, uv_T32], -1).reshape(-1, 5).astype("<f4")
        _, first, indices = np.unique(vertices.view("V20").ravel(), return_index=True, return_inverse=True)
        attributes = gl.Attributes(
            POSITION=add_accessor(vertices[first, :3], gl.VEC3, gl.FLOAT),
            TEXCOORD_0=add_accessor(vertices[first, 3:], gl.VEC2, gl.FLOAT),
        )
        indices_accessor = add_accessor(indices.reshape(-1, 1).astype("<u4"), gl.SCALAR, gl.UNSIGNED_INT)
        primitives.append(gl.Primitive(attributes=attributes, indices=indices_accessor, material=index))
    document.meshes = [gl.Mesh(primitives=primitives)]
    document.nodes = [gl.Node(mesh=0)]
    document.buffers = [gl.Buffer(byteLength=len(blob))]
    document.set_binary_blob(bytes(blob))
    write_bytes(path, b"".join(document.save_to_bytes()))
