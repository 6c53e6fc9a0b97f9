"""One labelled room in every form that pictures come in, made from the simulator's published conventions alone."""

from importlib.util import find_spec

import numpy as np
import pygltflib as gl
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from habitat_sdb.common.files import write_json
from habitat_sdb.data.glb_writer import write_glb
from habitat_sdb.data.houses import House, connectivity_entries
from habitat_sdb.data.mesh import GENERATOR, Surface, Texture

needs_habitat_sim = pytest.mark.skipif(not find_spec("habitat_sim"), reason="needs habitat-sim")
SCAN, CLAMP, MARKER_M = "room", 33071, 0.06
# Each skybox face's axis, and the directions in which its columns and rows grow. x is right, y down, z forward.
X, Y, Z = np.eye(3)
FACES = np.array([(-Y, -X, -Z), (-Z, -X, Y), (-X, Z, Y), (Z, X, Y), (X, -Z, Y), (Y, -X, Z)])
ROTATION = Rotation.from_euler("xyz", [-87, 4, 131], degrees=True).as_matrix()
POSITIONS = np.array([[3, -2, 1.5], [4.1, -0.7, 1.4], [1.2, -2.4, 2.6], [3.4, -3.6, 0.5]])
HOUSE = House(SCAN, ["a", "b", "c", "d"], POSITIONS, ~np.eye(4, dtype=bool), np.tile(ROTATION, (4, 1, 1)))


def label(face, s, t):
    """Red and green say where on a face, and blue says which face."""
    return np.stack(np.broadcast_arrays(120 + 80 * s, 120 + 80 * t, 30 + 35 * face), -1)


def expected_views(width, height):
    """What the first viewpoint sees of the cube, and which pixels are clear of its edges."""
    focal = height / 2 / np.tan(np.pi / 6)
    right, up = np.meshgrid(np.arange(width) + 0.5 - width / 2, height / 2 - np.arange(height) - 0.5)
    north = np.stack([right, np.full_like(right, focal), up], -1).reshape(-1, 3)
    turns = [Rotation.from_euler("xz", [30 * (v // 12 - 1), -30 * (v % 12)], degrees=True) for v in range(36)]
    ray = np.stack([turn.apply(north) for turn in turns]).reshape(36, height, width, 3) @ ROTATION
    face = (ray @ FACES[:, 0].T).argmax(-1)
    depth, s, t = np.einsum("...ij,...j->i...", FACES[face], ray)
    return label(face, s / depth, t / depth), np.maximum(abs(s), abs(t)) < 0.93 * depth


def face_images(size, markers=False):
    s, t = np.meshgrid(*[(np.arange(size) + 0.5) / size * 2 - 1] * 2)
    for face, (axis, across, down) in enumerate(FACES):
        pixels = label(face, s, t)
        ray = (axis + s[..., None] * across + t[..., None] * down) @ ROTATION.T
        for offset in POSITIONS[1:] - POSITIONS[0] if markers else ():
            aside = np.linalg.norm(np.cross(ray, offset), axis=-1) / np.linalg.norm(ray, axis=-1)
            pixels[(aside < MARKER_M) & (ray @ offset > 0)] = 255
        yield Image.fromarray(pixels.round().astype(np.uint8))


def surfaces():
    """The cube, with its labels both as textures and as corner colours, and a white marker at each neighbour."""
    st = np.array([[-1, -1], [-1, 1], [1, 1], [1, -1]])[[[0, 1, 2], [0, 2, 3]]]
    for face, image in enumerate(face_images(128)):
        axis, across, down = FACES[face]
        order = slice(None, None, 1 if np.cross(across, down) @ axis > 0 else -1)
        s, t = st[:, order, :1], st[:, order, 1:]
        corners = (axis + s * across + t * down) @ ROTATION.T
        uv, texture = (st[:, order] + 1) / 2, Texture(image, CLAMP, CLAMP)
        yield Surface(POSITIONS[0] + 5 * corners, uv, texture, label(face, s[..., 0], t[..., 0]))
        for place in POSITIONS[1:]:
            white = Texture(Image.new("RGB", (4, 4), "white"))
            yield Surface(place + 0.7 * MARKER_M * corners[:, ::-1], uv, white, np.full((2, 3, 3), 255))


def write_textured_glb(path, turn=np.eye(3)):  # noqa: B008
    write_glb(path, [Surface(surface.corners_T33 @ turn, surface.uv_T32, surface.texture) for surface in surfaces()])
    path.write_bytes(path.read_bytes().replace(GENERATOR.encode(), b"x" * len(GENERATOR)))


def write_obj(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines, materials = ["mtllib room.mtl"], []
    for number, (corners, uv, texture, *_) in enumerate(surfaces()):
        texture.image.save(path.with_name(f"room_{number:03}.jpg"), quality=98, subsampling=0)
        materials += [f"newmtl m{number}", "Kd 0.8 0.8 0.8", f"map_Kd room_{number:03}.jpg"]
        lines += [f"v {x} {y} {z}" for x, y, z in corners.reshape(-1, 3)]
        lines += [f"vt {u} {1 - v}" for u, v in uv.reshape(-1, 2)] + [f"usemtl m{number}"]
        lines += ["f " + " ".join(f"{n}/{n}" for n in 6 * number + first + np.arange(3)) for first in (1, 4)]
    path.write_text("\n".join(lines))
    path.with_name("room.mtl").write_text("\n".join(materials))


def write_coloured(path):
    """By trimesh, as .ply, .obj or .glb."""
    import trimesh

    corners, colours = (np.concatenate([s[field] for s in surfaces()]).reshape(-1, 3) for field in (0, 3))
    faces = np.arange(len(corners)).reshape(-1, 3)
    path.parent.mkdir(parents=True, exist_ok=True)
    trimesh.Trimesh(corners, faces, vertex_colors=colours.astype(np.uint8), process=False).export(path)
    assert path.suffix != ".glb" or gl.GLTF2.load(path).meshes[0].primitives[0].attributes.COLOR_0 is not None


def write_skyboxes(root, strip=False):
    folder = root / "v1" / "scans" / SCAN / "matterport_skybox_images"
    folder.mkdir(parents=True)
    faces = list(face_images(256, markers=True))
    for viewpoint in HOUSE.viewpoints:
        if strip:
            Image.fromarray(np.hstack(faces)).save(folder / f"{viewpoint}_skybox_small.jpg", quality=98)
        for number, face in enumerate([] if strip else faces):
            face.save(folder / f"{viewpoint}_skybox{number}_sami.jpg", quality=98)
    return folder


MP3D = f"scene_datasets/mp3d/{SCAN}/{SCAN}"
# For each form: what writes it into a data folder, and the settings that choose it.
FORMS = {
    "glb": (lambda root: write_textured_glb(root / f"{MP3D}.glb"), {}),
    "habitat_sim": (lambda root: write_textured_glb(root / f"{MP3D}.glb"), {"renderer": "habitat_sim"}),
    "hm3d": (
        lambda root: write_textured_glb(root / f"scene_datasets/hm3d/val/00800-{SCAN}/{SCAN}.basis.glb"),
        {"houses": "hm3d"},
    ),
    "obj": (lambda root: write_obj(root / "v1" / "scans" / SCAN / "matterport_mesh" / "f00d" / "f00d.obj"), {}),
    **{
        f"coloured_{kind}": (lambda root, k=kind: write_coloured(root / f"{MP3D}.{k}"), {})
        for kind in ("glb", "obj", "ply")
    },
    "skybox_faces": (write_skyboxes, {"source": "skybox"}),
    "skybox_strips": (lambda root: write_skyboxes(root, strip=True), {"source": "skybox"}),
}


def write_room(root, *forms):
    write_json(root / "connectivity" / f"{SCAN}_connectivity.json", connectivity_entries(HOUSE))
    for form in forms:
        FORMS[form][0](root)
    return root
