"""Reads the default scene of a glTF 2.0 file, for an unlit renderer. Shapes: V vertices, T triangles, I instances."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from habitat_sdb.data.mesh import GL_REPEAT, AlphaMode, EncodedImage, Surface, Texture, plain_texture
from habitat_sdb.vision.meshes.companions import UNCOLOURED, encoded_image
from habitat_sdb.vision.meshes.gltf_data import DRACO, MESHOPT, GltfData, Json, extension, named_file, read_json
from habitat_sdb.vision.meshes.polygons import check_triangle_count, gather, group_by

_TRIANGLES, _TRIANGLE_STRIP, _TRIANGLE_FAN = 4, 5, 6
_IMAGE_EXTENSIONS = ("GOOGLE_texture_basis", "KHR_texture_basisu", "EXT_texture_webp")
# The starts of the names of the extensions that are applied here, or that change nothing in an unlit still image.
_ALLOWED_EXTENSIONS = (
    *(DRACO, *MESHOPT, *_IMAGE_EXTENSIONS),
    *("KHR_mesh_quantization", "KHR_texture_transform", "KHR_node_", "EXT_mesh_gpu_instancing", "KHR_materials_"),
    *("KHR_lights_", "EXT_lights_", "KHR_animation_", "KHR_audio", "KHR_xmp", "KHR_interactivity"),
)
# Glass that transmits everything is left faintly visible, in the place of its reflections.
_MAX_TRANSMISSION = 0.9
# Vertices' alpha is applied a triangle at a time, in this many steps.
_VERTEX_ALPHA_STEPS = 8


class _Material(NamedTuple):
    texture: int | None
    colour: tuple[float, ...]  # RGBA from 0 to 1, which multiplies the texture
    alpha_mode: AlphaMode
    alpha_cutoff: float


def companion_files(path: Path) -> Iterator[Path]:
    with path.open("rb") as file:
        document = read_json(file)
    for item in [*document.get("buffers", []), *document.get("images", [])]:
        if item.get("uri") and not item["uri"].startswith("data:"):
            # A missing file is an error only once it is needed, which a normal map never is.
            with suppress(ValueError):
                yield named_file(path, item["uri"])


def read(path: Path) -> Iterator[Surface]:
    data = GltfData(path)
    required = data.document.get("extensionsRequired", [])
    if unsupported := [name for name in required if not name.startswith(_ALLOWED_EXTENSIONS)]:
        raise ValueError(f"it needs {', '.join(unsupported)}; export it without that extension")
    placed = list(_placed_primitives(data))
    check_triangle_count(sum(_triangle_count(data, primitive) * len(places) for primitive, _, places in placed))
    open_texture = cache(partial(_texture, data))
    for primitive, weights, transform_I44 in placed:
        entry = data.item("materials", primitive["material"]) if "material" in primitive else {}
        material, texture_info = _material(entry)
        uv_change = extension(texture_info, "KHR_texture_transform")
        uv_name = f"TEXCOORD_{uv_change.get('texCoord', texture_info.get('texCoord', 0))}"
        attributes, indices = data.geometry(primitive, ["POSITION", "COLOR_0", uv_name])
        position_V3 = attributes["POSITION"]
        for weight, target in zip(weights, primitive.get("targets", []), strict=False):
            if weight and "POSITION" in target:
                position_V3 = position_V3 + weight * data.accessor(target["POSITION"])
        mode = _TRIANGLES if extension(primitive, DRACO) else primitive.get("mode", _TRIANGLES)
        vertex_T3 = _triangles(np.arange(len(position_V3)) if indices is None else indices, mode)
        corners_T33, vertex_T3 = _instances(position_V3, vertex_T3, transform_I44)

        uv_T32 = np.zeros((len(vertex_T3), 3, 2), np.float32)
        if texture_info and uv_name in attributes:
            uv_T32 = gather(_transformed_uv(attributes[uv_name], uv_change), vertex_T3)
        colour_V = _vertex_colours(attributes["COLOR_0"]) if "COLOR_0" in attributes else None
        colours_T33 = None if colour_V is None else gather(colour_V[:, :3], vertex_T3)
        for alpha, rows in _by_vertex_alpha(material, colour_V, vertex_T3):
            faded = material._replace(colour=(*material.colour[:3], alpha * material.colour[3]))
            yield Surface(
                corners_T33[rows],
                uv_T32[rows],
                open_texture(faded) if "material" in primitive or colour_V is not None else UNCOLOURED,
                None if colours_T33 is None else colours_T33[rows],
                bool(entry.get("doubleSided")),
            )


def _placed_primitives(data: GltfData) -> Iterator[tuple[Json, list[float], np.ndarray]]:
    """Yields each primitive that has faces, its morph weights, and the transforms of its instances."""
    nodes = data.document.get("nodes", [])
    if data.document.get("scenes"):
        roots = data.item("scenes", data.document.get("scene", 0)).get("nodes", [])
    else:
        roots = sorted(set(range(len(nodes))).difference(*(node.get("children", []) for node in nodes)))
    pending = [(index, np.eye(4)) for index in roots]
    seen = set()
    while pending:
        index, parent = pending.pop()
        if index in seen:
            raise ValueError(f"node {index} has two parents")
        seen.add(index)
        node = data.item("nodes", index)
        if not extension(node, "KHR_node_visibility").get("visible", True):
            continue
        transform = parent @ _local_transform(node)
        pending += [(child, transform) for child in node.get("children", [])]
        if "mesh" not in node:
            continue
        mesh = data.item("meshes", node["mesh"])
        transform_I44 = transform @ _instance_transforms(data, node)
        for primitive in mesh["primitives"]:
            if primitive.get("mode", _TRIANGLES) >= _TRIANGLES and "POSITION" in primitive["attributes"]:
                yield primitive, node.get("weights") or mesh.get("weights", []), transform_I44


def _local_transform(node: Json) -> np.ndarray:
    if node.get("matrix"):
        return np.array(node["matrix"], float).reshape(4, 4).T
    return _compose(*(np.array([node[key]]) if key in node else None for key in ("translation", "rotation", "scale")))[
        0
    ]


def _instance_transforms(data: GltfData, node: Json) -> np.ndarray:
    accessors = extension(node, "EXT_mesh_gpu_instancing").get("attributes", {})
    names = "TRANSLATION", "ROTATION", "SCALE"
    return _compose(*(data.accessor(accessors[name]) if name in accessors else None for name in names))


def _compose(
    translation_I3: np.ndarray | None, rotation_I4: np.ndarray | None, scale_I3: np.ndarray | None
) -> np.ndarray:
    """Returns the 4 x 4 matrices that scale, then rotate, then translate."""
    count = max((len(part) for part in (translation_I3, rotation_I4, scale_I3) if part is not None), default=1)
    transform_I44 = np.tile(np.eye(4), (count, 1, 1))
    if rotation_I4 is not None:
        from scipy.spatial.transform import Rotation

        transform_I44[:, :3, :3] = Rotation.from_quat(rotation_I4.astype(float)).as_matrix()
    if scale_I3 is not None:
        transform_I44[:, :3, :3] *= scale_I3[:, None]
    if translation_I3 is not None:
        transform_I44[:, :3, 3] = translation_I3
    return transform_I44


def _triangle_count(data: GltfData, primitive: Json) -> int:
    count = data.item("accessors", primitive.get("indices", primitive["attributes"]["POSITION"]))["count"]
    return count // 3 if primitive.get("mode", _TRIANGLES) == _TRIANGLES else count


def _triangles(indices: np.ndarray, mode: int) -> np.ndarray:
    if mode == _TRIANGLES:
        return indices[: len(indices) // 3 * 3].reshape(-1, 3)
    first_T = np.arange(len(indices) - 2)
    if mode == _TRIANGLE_FAN:
        return indices[np.stack([np.zeros_like(first_T), first_T + 1, first_T + 2], 1)]
    # Every other triangle of a strip is wound the other way.
    odd_T = first_T % 2
    return indices[np.stack([first_T, first_T + 1 + odd_T, first_T + 2 - odd_T], 1)]


def _instances(
    position_V3: np.ndarray, vertex_T3: np.ndarray, transform_I44: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the corners of every instance's triangles, and each corner's vertex. A mirror keeps the front."""
    corners = []
    vertices = []
    for transform in transform_I44:
        vertices.append(vertex_T3[:, ::-1] if np.linalg.det(transform) < 0 else vertex_T3)
        placed_V3 = (position_V3 @ transform[:3, :3].T + transform[:3, 3]).astype(np.float32)
        corners.append(gather(placed_V3, vertices[-1]))
    return np.concatenate(corners), np.concatenate(vertices)


def _transformed_uv(uv_V2: np.ndarray, change: Json) -> np.ndarray:
    cos = np.cos(change.get("rotation", 0))
    sin = np.sin(change.get("rotation", 0))
    turned_V2 = (uv_V2 * change.get("scale", 1)) @ np.array([[cos, -sin], [sin, cos]])
    return (turned_V2 + change.get("offset", 0)).astype(np.float32)


def _vertex_colours(values: np.ndarray) -> np.ndarray:
    """Returns levels from 0 to 255. Some exporters leave out that their integers are normalised."""
    fractions = values / np.iinfo(values.dtype).max if values.dtype.kind in "iu" else values
    return (255 * fractions.clip(0, 1)).round().astype(np.uint8)


def _by_vertex_alpha(
    material: _Material, colour_V: np.ndarray | None, vertex_T3: np.ndarray
) -> list[tuple[float, np.ndarray | slice]]:
    """Returns each alpha that the triangles' vertices give them, with the triangles that have it."""
    if material.alpha_mode == "opaque" or colour_V is None or colour_V.shape[1] < 4:
        return [(1, slice(None))]
    step_T = (colour_V[vertex_T3, 3].mean(1) / 255 * _VERTEX_ALPHA_STEPS).round().astype(int)
    return [(step / _VERTEX_ALPHA_STEPS, rows) for step, rows in group_by(step_T).items()]


def _material(entry: Json) -> tuple[_Material, Json]:
    """Returns what gives a material its colour, and its reference to a texture, which may be empty."""
    if older := extension(entry, "KHR_materials_pbrSpecularGlossiness"):
        texture_info = older.get("diffuseTexture", {})
        *colour, alpha = older.get("diffuseFactor", (1, 1, 1, 1))
    else:
        texture_info = entry.get("pbrMetallicRoughness", {}).get("baseColorTexture", {})
        *colour, alpha = entry.get("pbrMetallicRoughness", {}).get("baseColorFactor", (1, 1, 1, 1))
    # Baked scans are often exported as black surfaces that emit their texture.
    emission = entry.get("emissiveFactor", (0, 0, 0))
    if any(emission) and (not any(colour) or ("emissiveTexture" in entry and not texture_info)):
        texture_info = entry.get("emissiveTexture", {})
        colour = emission
    alpha_mode = entry.get("alphaMode", "OPAQUE").lower()
    if alpha_mode not in ("mask", "blend"):
        alpha_mode = "opaque"
        alpha = 1
    transmission = extension(entry, "KHR_materials_transmission")
    if transmission.get("transmissionFactor") and "transmissionTexture" not in transmission and alpha_mode != "mask":
        alpha_mode = "blend"
        alpha *= 1 - _MAX_TRANSMISSION * transmission["transmissionFactor"]
    rgba = tuple(min(max(level, 0), 1) for level in (*colour, alpha))
    return _Material(texture_info.get("index"), rgba, alpha_mode, entry.get("alphaCutoff", 0.5)), texture_info


def _texture(data: GltfData, material: _Material) -> Texture:
    # For each channel, what each of a texture's levels becomes.
    levels = (np.outer(material.colour, np.arange(256))).round().astype(int)
    if material.alpha_mode == "mask":
        levels[3] = np.where(material.colour[3] * np.arange(256) / 255 >= material.alpha_cutoff, 255, 0)
    entry = {} if material.texture is None else data.item("textures", material.texture)
    source = extension(entry, *_IMAGE_EXTENSIONS).get("source", entry.get("source"))
    if source is None:
        return plain_texture(tuple(levels[:, 255].tolist()))
    mode = "RGB" if material.alpha_mode == "opaque" else "RGBA"
    image = encoded_image(data.path, f"texture {material.texture}", data.image(source), mode)

    def decode() -> Image.Image:
        return image.decode().point(levels[: len(mode)].ravel().tolist())

    sampler = data.item("samplers", entry["sampler"]) if "sampler" in entry else {}
    return Texture(
        image if (levels == np.arange(256)).all() else EncodedImage(image.size, decode),
        sampler.get("wrapS", GL_REPEAT),
        sampler.get("wrapT", GL_REPEAT),
        material.alpha_mode,
    )
