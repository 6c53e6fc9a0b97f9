import struct

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from habitat_sdb.common.errors import UserError
from habitat_sdb.vision.meshes import obj
from habitat_sdb.vision.meshes.formats import read_mesh, scene_files
from habitat_sdb.vision.meshes.polygons import triangulate
from tests.vision.exported import COLOURS, WALLS, assert_walls, encoded, gltf_room, views

NAMES = ["wall north", "wall east", "Material #3", "Küche"]
BLACK = (0, 0, 0)
# A pane before the north wall, with a notch that the middle of view 12 looks through.
NOTCHED = [(x, 1, z) for x, z in [(-1, -1), (-0.3, -1), (-0.3, 0.3), (0.3, 0.3), (0.3, -1), (1, -1), (1, 1), (-1, 1)]]
PLY_ENCODINGS = ["ascii", "binary_little_endian", "binary_big_endian"]


def write_obj(folder, materials=None, library="room.mtl", extra="", encodings=("utf-8", "utf-8"), newline="\n"):
    """Wall i has the material NAMES[i], whose statements are materials[i]."""
    materials = materials or ["Kd {} {} {}".format(*colour / 255) for colour in COLOURS]
    lines = [f"mtllib {library}", *("v {} {} {}".format(*corner) for corner in WALLS.reshape(-1, 3))]
    lines += ["vt 0 0", "vt 1 0", "vt 1 1", "vt 0 1"]
    for wall, name in enumerate(NAMES):
        lines += [f"usemtl {name}", "f " + " ".join(f"{4 * wall + n}/{n}" for n in range(1, 5)) + " # a wall"]
    (folder / "room.obj").write_text("\n".join([*lines, extra]), encodings[0], newline=newline)
    (folder / library).parent.mkdir(parents=True, exist_ok=True)
    text = "".join(f"newmtl {name}\n\t{statements}\n" for name, statements in zip(NAMES, materials, strict=True))
    (folder / library).write_text(text, encodings[1], newline=newline)
    return folder / "room.obj"


def write_ply(path, encoding, elements, comments=(), newline="\n"):
    """`elements` maps a name to its properties and rows. A list property's value is a list."""
    codes = {"uchar": "B", "int": "i", "float": "f", "double": "d"}
    header = ["ply", f"format {encoding} 1.0", *(f"comment {comment}" for comment in comments)]
    body = b""
    for name, (properties, rows) in elements.items():
        header += [f"element {name} {len(rows)}", *(f"property {declared}" for declared in properties)]
        for row in rows:
            layout = "<" if "little" in encoding else ">"
            values = []
            for declared, value in zip(map(str.split, properties), row, strict=True):
                is_list = declared[0] == "list"
                layout += codes[declared[1]] + codes[declared[2]] * len(value) if is_list else codes[declared[0]]
                values += [len(value), *value] if is_list else [value]
            text = " ".join(map(str, values)) + newline
            body += text.encode() if encoding == "ascii" else struct.pack(layout, *values)
    path.write_bytes(newline.join([*header, "end_header", ""]).encode() + body)
    return path


def ply_vertices(corners=WALLS):
    return ["float x", "float y", "double z"], np.reshape(corners, (-1, 3)).tolist()


@given(st.integers(0, 1000), st.integers(4, 12))
def test_triangles_cover_exactly_their_polygon_and_face_its_way(seed, size):
    rng = np.random.default_rng(seed)
    angles = (np.arange(size) + rng.uniform(0, 0.9, size)) * 2 * np.pi / size
    flat = rng.uniform(0.1, 1, (size, 1)) * np.stack([np.cos(angles), np.sin(angles)], 1)
    corners, faces = triangulate(Rotation.random(None, seed).apply(np.insert(flat, 2, 1, 1)), np.array([size]))
    areas = np.linalg.det(flat[corners[:, 1:]] - flat[corners[:, :1]]) / 2
    assert areas.min() >= 0 and areas.sum() == pytest.approx(shapely.Polygon(flat).area) and not faces.any()


@pytest.mark.parametrize("start", [0, 3, 6])
def test_an_opening_in_a_concave_face_stays_open(tmp_path, start):
    pane = ["v {} {} {}".format(*corner) for corner in np.roll(NOTCHED, start, 0)]
    path = write_obj(tmp_path, extra="\n".join([*pane, "usemtl wall east", "f -8 -7 -6 -5 -4 -3 -2 -1"]))
    np.testing.assert_allclose(views(path)[12, 16, [16, 2]], COLOURS[:2], atol=3)


@pytest.mark.parametrize(
    ("encodings", "newline"),
    [(("latin-1", "latin-1"), "\r\n"), (("latin-1", "utf-8-sig"), "\n"), (("utf-16", "latin-1"), "\r")],
)
def test_material_names_match_in_any_encoding(tmp_path, encodings, newline):
    assert_walls(write_obj(tmp_path, encodings=encodings, newline=newline))


def test_options_on_a_texture_move_scale_and_clamp_it(tmp_path):
    statements = []
    options = ["-s 0.2 0.2 1", "-bm 1 -o 0.75 0.75 -s .1 .1", "-clamp on -o 5.75 5.75", "-blendu off -mm 0 1 -s .5 .5"]
    for wall, (option, (row, column)) in enumerate(zip(options, [(1, 0), (0, 1), (0, 1), (1, 0)], strict=True)):
        pixels = np.zeros((2, 2, 3))
        pixels[row, column] = COLOURS[wall]
        (tmp_path / f"wall {wall}.png").write_bytes(encoded(pixels))
        statements.append(f"Kd 0 0 0\nmap_Kd {option} wall {wall}.png")
    assert_walls(write_obj(tmp_path, statements))


def test_textures_are_found_anywhere_in_the_folder_and_all_count_as_the_scene(tmp_path):
    places = {
        "0.png": "mat/deep/0.png",
        "..\\tex\\a\\1.PNG": "mat/tex/a/1.png",
        "C:\\Users\\me\\export\\images\\2.png": "images/2.png",
        "images/3.png": "images/3.png",
    }
    for place, colour in zip(places.values(), COLOURS, strict=True):
        (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / place).write_bytes(encoded([[colour]]))
    path = write_obj(tmp_path, [f"map_Kd {name}" for name in places], "mat/deep/room.mtl")
    assert_walls(path)
    expected = {tmp_path / name for name in ["room.obj", "mat/deep/room.mtl", *places.values()]}
    assert {file.resolve() for file in scene_files(path)} == expected


def test_a_large_obj_is_searched_for_its_libraries_only_once_until_it_changes(tmp_path, monkeypatch):
    padding = "v 0 0 0\n" * 2**17
    path = write_obj(tmp_path, extra=padding)
    assert scene_files(path) == [path, tmp_path / "room.mtl"]
    write_obj(tmp_path, library="another.mtl", extra=padding)
    assert scene_files(path) == [path, tmp_path / "another.mtl"]
    monkeypatch.setattr(obj, "_library_names", None)
    assert scene_files(path) == [path, tmp_path / "another.mtl"]


def test_an_mtl_gives_opacity_by_a_factor_or_a_map(tmp_path):
    (tmp_path / "grey.png").write_bytes(encoded([[51]]))
    (tmp_path / "leaf.png").write_bytes(encoded([[(200, 100, 0, 128)]]))
    materials = ["Kd 1 0 0\nd 0.4", "Kd 0 1 0\nTr 1", "Kd 0 0 1\nmap_d grey.png", "map_Kd leaf.png\nmap_d leaf.png"]
    assert_walls(write_obj(tmp_path, materials), expected=[(102, 0, 0), (0, 255, 0), (0, 0, 51), (100, 50, 0)])


@pytest.mark.parametrize("statement", ["", "usemtl unknown\n"])
def test_faces_without_a_material_are_grey_and_the_rest_keep_theirs(tmp_path, statement):
    path = write_obj(tmp_path)
    path.write_text(path.read_text("utf-8").replace("usemtl wall north\n", statement), "utf-8")
    north, *others = views(path)[12:24:3, 16, 16]
    assert np.ptp(north) == 0 and north[0] > 50
    np.testing.assert_allclose(others, COLOURS[1:], atol=3)


@pytest.mark.parametrize("kind", ["ply", "obj", "glb"])
def test_a_mesh_without_colours_shows_its_shape(tmp_path, kind):
    if kind == "ply":
        faces = ["list uchar int vertex_index"], [[face] for face in np.arange(16).reshape(4, 4).tolist()]
        path = write_ply(tmp_path / "room.ply", "ascii", {"vertex": ply_vertices(), "face": faces})
    elif kind == "obj":
        path = write_obj(tmp_path, ["Kd 0.8 0.8 0.8"] * 4, extra="usemtl unknown\nf 1 2 7")
    else:
        room = gltf_room()
        for primitive in room.primitives:
            del primitive["material"]
        path = room.save(tmp_path / "room.glb")
    greys = np.sort(views(path)[12:24:3, 16, 16, 0])
    assert greys[0] > 50 and np.diff(greys).min() > 10


@pytest.mark.parametrize("encoding", PLY_ENCODINGS)
def test_each_face_of_a_ply_takes_its_own_texture(tmp_path, encoding):
    for wall, colour in enumerate(COLOURS):
        (tmp_path / f"wall {wall}.png").write_bytes(encoded([[BLACK], [colour]]))
    uv = [0, 0.1, 1, 0.1, 1, 0.4, 0, 0.4]
    rows = [[list(range(4 * wall, 4 * wall + 4)), uv, wall] for wall in (2, 0, 3, 1)]
    faces = ["list uchar int vertex_indices", "list uchar float texcoord", "int texnumber"], rows
    comments = [f"TextureFile wall {wall}.png" for wall in range(4)]
    path = write_ply(tmp_path / "room.ply", encoding, {"vertex": ply_vertices(), "face": faces}, comments)
    assert_walls(path)
    (tmp_path / "wall 2.png").unlink()
    with pytest.raises(UserError, match=r"needs wall 2\.png"):
        read_mesh(path)


@pytest.mark.parametrize("encoding", PLY_ENCODINGS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_ply_mixes_faces_of_any_size(tmp_path, encoding, newline):
    polygons = [(0, [0, 1, 2]), (0, [0, 2, 3]), (1, [4, 5, 6, 7]), (2, [8, 9, 10, 11]), (3, [12, 13, 14, 15])]
    rows = [[1.5, indices, *COLOURS[wall].tolist()] for wall, indices in [*polygons, (1, list(range(16, 24)))]]
    faces = ["float quality", "list uchar int vertex_indices", "uchar red", "uchar green", "uchar blue"], rows
    elements = {"vertex": ply_vertices([*WALLS.reshape(-1, 3), *NOTCHED]), "face": faces, "other": (["int n"], [[1]])}
    path = write_ply(tmp_path / "room.ply", encoding, elements, newline=newline)
    assert_walls(path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match="truncated"):
        read_mesh(path)


def test_a_ply_of_strips_with_float_colours(tmp_path):
    properties, positions = ply_vertices()
    rows = [[*position, *COLOURS[number // 4] / 255] for number, position in enumerate(positions)]
    strips = ["list int int vertex_indices"], [[[0, 1, 3, 2, -1, 6, 7, 5, 4]], [[8, 9, 11, 10, -1, 14, 15, 13, 12, -1]]]
    elements = {"vertex": ([*properties, "float red", "float green", "float blue"], rows), "tristrips": strips}
    assert_walls(write_ply(tmp_path / "room.ply", "binary_little_endian", elements))


def test_a_point_cloud_or_a_bad_index_is_an_error(tmp_path):
    with pytest.raises(UserError, match="points and lines cannot be drawn"):
        read_mesh(write_ply(tmp_path / "points.ply", "ascii", {"vertex": ply_vertices()}))
    with pytest.raises(UserError, match="names a vertex"):
        read_mesh(write_obj(tmp_path, extra="f 1 2 99"))


def test_the_sheet_never_replaces_a_texture(tmp_path, refused):
    (tmp_path / "wide.png").write_bytes(encoded(np.zeros((3, 12, 3))))
    path = write_obj(tmp_path, ["map_Kd wide.png"] * 4)
    assert "scene's own files" in refused("render", path, "--at", 0, 0, 0, "--out", tmp_path / "wide.png")
