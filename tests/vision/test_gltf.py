import json
import subprocess
import sys

import numpy as np
import pytest

from habitat_sdb.api.rendering import render
from habitat_sdb.common.errors import UserError
from habitat_sdb.vision.meshes.formats import read_mesh, scene_files
from habitat_sdb.vision.scene import build_scene
from tests.vision.exported import COLOURS, QUAD, UV, WALLS, Gltf, assert_walls, encoded, gltf_room, views

PANE = WALLS[0] / 2
WHITE = (255, 255, 255)


@pytest.fixture
def glb(tmp_path):
    return tmp_path / "room.glb"


def test_a_y_up_file_gives_the_views_of_the_z_up_one(glb):
    upright = views(gltf_room().save(glb), at=(0.5, 1, 0.7))
    east, north, up = np.moveaxis(WALLS, 2, 0)
    turned = views(gltf_room(np.stack([east, up, -north], 2)).save(glb), "--up", "y", at=(0.5, 1, 0.7))
    assert np.abs(turned - upright).mean() < 0.1


@pytest.mark.parametrize("wrong", [{"at": (0, 0)}, {"at": "abc"}, {"size": 2.5}, {"up": "x"}, {"renderer": "gl"}])
def test_render_names_a_wrong_argument(glb, wrong):
    with pytest.raises(UserError, match=rf"\b{next(iter(wrong))}\W+must be"):
        render(gltf_room().save(glb), **{"at": (0, 0, 0)} | wrong)


def test_nested_transforms_apply_and_mirrors_keep_the_front(glb):
    room = Gltf()
    room.quad([[1, 0, 0], [0, 2, 0], [0, 0, 3], [0, 0, 0]])
    room.json["nodes"][0]["scale"] = [-1, 1, 1]
    parent = room.add("nodes", children=[0], rotation=[0, 0, 0.5**0.5, 0.5**0.5], translation=[0, 0, 10])
    room.json["scenes"][0]["nodes"] = [parent]
    corners = read_mesh(room.save(glb)).surfaces[0].corners_T33[0]
    np.testing.assert_allclose(corners, [[0, 0, 13], [-2, 0, 10], [0, -1, 10]], atol=1e-6)


@pytest.mark.parametrize(
    ("mode", "texture_alpha", "factor_alpha", "settings", "opacity"),
    [
        ("MASK", 100, 1, {}, 0),
        ("MASK", 150, 1, {}, 1),
        ("MASK", 100, 1, {"alphaCutoff": 0.3}, 1),
        ("MASK", 255, 0.4, {}, 0),
        ("MASK", None, 0.4, {}, 0),
        ("BLEND", 0, 1, {}, 0),
        ("BLEND", 102, 1, {}, 0.4),
        ("BLEND", 204, 0.5, {"doubleSided": True}, 0.4),
        ("BLEND", None, 0.7, {}, 0.7),
        ("BLEND", None, 0, {}, 0),
        ("BLEND", 255, 1, {}, 1),
        ("OPAQUE", 0, 0, {}, 1),
        ("OPAQUE", None, 1, {"extensions": {"KHR_materials_transmission": {"transmissionFactor": 1}}}, 0.1),
    ],
)
def test_a_pane_covers_what_lies_behind_it_by_its_alpha(glb, mode, texture_alpha, factor_alpha, settings, opacity):
    room = gltf_room()
    pixels = None if texture_alpha is None else [[(*WHITE, texture_alpha)]]
    room.quad(PANE, pixels, (1, 1, 1, factor_alpha), alphaMode=mode, **settings)
    assert_walls(room.save(glb), expected=[255 * opacity + (1 - opacity) * COLOURS[0], *COLOURS[1:]])


@pytest.mark.parametrize("mode", ["MASK", "BLEND"])
def test_holes_lie_where_the_texture_has_them_through_any_number_of_layers(glb, mode):
    room = gltf_room()
    for distance in np.linspace(1, 1.5, 8):
        room.quad(PANE * distance, [[(*WHITE, 255), (*WHITE, 0)]], alphaMode=mode)
    north = views(room.save(glb))[12]
    np.testing.assert_allclose(north[16, [8, 24]], [WHITE, COLOURS[0]], atol=3)


def test_vertices_alpha_is_blended(glb):
    room = gltf_room()
    pane = room.quad(PANE, alphaMode="BLEND")
    pane["attributes"]["COLOR_0"] = room.accessor(np.uint8([(0, 0, 255, 64)] * 4), normalized=True)
    assert_walls(room.save(glb), expected=[0.75 * COLOURS[0] + (0, 0, 64), *COLOURS[1:]])


@pytest.mark.parametrize("double_sided", [False, True])
def test_only_a_double_sided_material_has_a_back(glb, double_sided):
    room = gltf_room(WALLS[:, ::-1], doubleSided=double_sided)
    assert_walls(room.save(glb), expected=COLOURS if double_sided else 0 * COLOURS)


def test_a_gltf_file_has_its_data_inside_or_beside_it(tmp_path):
    room = gltf_room()
    assert_walls(room.save(tmp_path / "room.gltf"))
    (tmp_path / "a" / "b").mkdir(parents=True)
    image = tmp_path / "a" / "b" / "north wall.png"
    image.write_bytes(encoded([[WHITE]]))
    (tmp_path / "room.bin").write_bytes(room.blob)
    room.json["images"][0] = {"uri": "a/b/north%20wall.png"}
    room.add("images", uri="unused_normals.png")
    path = room.save(tmp_path / "room.gltf", "room.bin")
    assert_walls(path, expected=[WHITE, *COLOURS[1:]])
    assert scene_files(path) == [path, image, tmp_path / "room.bin"]


def draco(room):
    import DracoPy

    for primitive, corners in zip(room.primitives, WALLS, strict=True):
        content = DracoPy.encode(corners, QUAD.reshape(2, 3), tex_coord=UV.astype(float))
        ids = {attribute["num_components"]: attribute["unique_id"] for attribute in DracoPy.decode(content).attributes}
        compressed = {"bufferView": room.view(content), "attributes": {"POSITION": ids[3], "TEXCOORD_0": ids[2]}}
        primitive["extensions"] = {"KHR_draco_mesh_compression": compressed}
    for accessor in room.json["accessors"]:
        del accessor["bufferView"]
    room.json["extensionsRequired"] = ["KHR_draco_mesh_compression"]


def meshopt(room):
    codec = pytest.importorskip("meshopt")
    for primitive, corners in zip(room.primitives, WALLS, strict=True):
        for accessor, rows, settings in (
            (primitive["indices"], QUAD, {"mode": "TRIANGLES", "byteStride": 2}),
            (
                primitive["attributes"]["POSITION"],
                codec.encode_filter_exp(corners, 16),
                {"mode": "ATTRIBUTES", "byteStride": 12, "filter": "EXPONENTIAL"},
            ),
        ):
            view = room.json["bufferViews"][room.view(codec.encode_gltf_buffer(rows, settings["mode"]))]
            compressed = {"EXT_meshopt_compression": view | settings | {"count": len(rows)}}
            plain = room.add("bufferViews", buffer=1, byteLength=rows.nbytes, extensions=compressed)
            room.json["accessors"][accessor]["bufferView"] = plain
    room.json["buffers"] = [{}, {"byteLength": 48}]
    room.json["extensionsRequired"] = ["EXT_meshopt_compression"]


def webp(room):
    for number, colour in enumerate(COLOURS):
        source = room.json["textures"][room.texture([[colour]], "WEBP")["index"]]
        room.json["textures"][number] = {"extensions": {"EXT_texture_webp": source}}
    room.json["extensionsRequired"] = ["EXT_texture_webp"]


def sparse(room):
    """Two walls replace a buffer's values, and two replace zeros."""
    for number, primitive in enumerate(room.primitives):
        accessor = room.json["accessors"][primitive["attributes"]["POSITION"]]
        indices = {"bufferView": room.view(bytes(range(4))), "componentType": 5121}
        accessor["sparse"] = {"count": 4, "indices": indices, "values": {"bufferView": accessor.pop("bufferView")}}
        if number % 2:
            accessor["bufferView"] = room.view(np.ones(12, np.float32).tobytes())


def strips_and_fans(room):
    """The strips start at different corners, so that each of their triangles is the one in the view's middle."""
    for primitive, order in zip(room.primitives, [(0, 1, 3, 2), (2, 3, 1, 0)], strict=False):
        primitive |= {"mode": 5, "indices": room.accessor(np.uint8(order))}
    room.primitives[2] |= {"mode": 6, "indices": room.accessor(np.uint8([1, 2, 3, 0]))}
    room.primitives[3]["mode"] = 6
    del room.primitives[3]["indices"]


def specular_glossiness(room):
    for number, material in enumerate(room.json["materials"]):
        diffuse = (
            {"diffuseFactor": [*COLOURS[number] / 255, 1]} if number % 2 else {"diffuseTexture": {"index": number}}
        )
        material["extensions"] = {"KHR_materials_pbrSpecularGlossiness": diffuse}
        material["pbrMetallicRoughness"] = {}
    room.json["extensionsRequired"] = ["KHR_materials_pbrSpecularGlossiness"]


def emissive(room):
    for number, material in enumerate(room.json["materials"]):
        material |= {"emissiveTexture": {"index": number}, "emissiveFactor": [1, 1, 1]}
        material["pbrMetallicRoughness"] = {"baseColorFactor": [0, 0, 0, 1]}


def required_lights(room):
    room.json["extensionsRequired"] = ["KHR_lights_punctual", "KHR_materials_clearcoat"]


def instances(room):
    room.json["nodes"][0]["translation"] = [0, 0, 9]
    shifts = room.accessor(np.float32([[50, 0, 0], [0, 0, -9]]))
    room.json["nodes"][0]["extensions"] = {"EXT_mesh_gpu_instancing": {"attributes": {"TRANSLATION": shifts}}}


def morphed(room):
    room.json["nodes"][0]["translation"] = [0, 0, 9]
    room.json["meshes"][0]["weights"] = [0.5]
    for primitive in room.primitives:
        primitive["targets"] = [{"POSITION": room.accessor(np.float32([[0, 0, -18]] * 4))}]


def no_scenes(room):
    del room.json["scenes"]


@pytest.mark.parametrize(
    "rewrite",
    [
        *(draco, meshopt, webp, sparse, strips_and_fans, specular_glossiness),
        *(emissive, required_lights, instances, morphed, no_scenes),
    ],
)
def test_each_way_to_store_the_room_gives_the_same_views(glb, rewrite):
    room = gltf_room()
    expected = views(room.save(glb))
    rewrite(room)
    assert np.abs(views(room.save(glb)) - expected).mean() < 0.5


def test_habitat_sim_is_not_given_a_compression_that_it_lacks(glb):
    from habitat_sdb.vision.sources.habitat_sim import _LoadedHouse

    room = gltf_room()
    webp(room)
    with pytest.raises(UserError, match="needs EXT_texture_webp"):
        _LoadedHouse(room.save(glb), None)


def test_a_plain_file_loads_no_decoder_and_filters_no_warning(glb):
    code = f"""
import sys, warnings, pathlib, numpy
before = list(warnings.filters)
from habitat_sdb.vision.meshes.formats import read_mesh
read_mesh(pathlib.Path({str(gltf_room().save(glb))!r})).surfaces[0].texture.decoded()
assert warnings.filters == before
assert not {{"opengl_basisu", "DracoPy", "meshopt", "tinyobjloader", "mapbox_earcut"}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(extensionsRequired=["EXT_texture_avif"]), "needs EXT_texture_avif"),
        (lambda d: d["nodes"][0].update(children=[0]), "two parents"),
        (lambda d: d["accessors"][0].update(count=10**6), "outside bufferViews"),
        (lambda d: d["accessors"][0].update(count=3), "names a vertex"),
        (lambda d: d["accessors"][2].update(count=10**10), "1 to 50,000,000 triangles"),
        (lambda d: d["bufferViews"][0].update(byteLength=45), "texture 0 cannot be read"),
        (lambda d: d["images"].insert(0, {"uri": "../../secret.png"}), "not in the scene's folder"),
        (lambda d: d["images"].insert(0, {"uri": "lost.png"}), "needs lost.png"),
        (lambda d: d["meshes"][0].update(primitives=[{"mode": 0, "attributes": {"POSITION": 0}}]), "no triangles"),
        (lambda d: d["asset"].update(version="1.0"), r"glTF 1\.0"),
        (lambda d: d.update(nodes=["north"]), "malformed"),
    ],
)
def test_what_cannot_be_drawn_is_an_error(glb, change, message):
    room = gltf_room()
    change(room.json)
    with pytest.raises(UserError, match=f"room.glb.*{message}"):
        build_scene(read_mesh(room.save(glb)))


@pytest.mark.parametrize("compress", [draco, meshopt])
def test_damaged_compressed_geometry_is_an_error(glb, compress):
    room = gltf_room()
    plain_size = len(room.blob)
    compress(room)
    room.blob = room.blob[:plain_size].ljust(len(room.blob), b"\7")
    with pytest.raises(UserError, match="geometry is damaged"):
        read_mesh(room.save(glb))


def test_a_truncated_missing_or_version_1_scene_is_named(glb, refused, tmp_path):
    content = gltf_room().save(glb).read_bytes()
    options = ["--at", 0, 0, 0, "--out", tmp_path / "views.png"]
    glb.write_bytes(content[:-40])
    assert "room.glb: it is truncated" in refused("render", glb, *options)
    glb.write_bytes(content[:4] + b"\1" + content[5:])
    assert "glTF 1.0" in refused("render", glb, *options)
    assert "absent.glb: No such file" in refused("render", tmp_path / "absent.glb", *options)
    assert not (tmp_path / "views.png").exists()


@pytest.mark.parametrize("place", [0.0, 0.3, 0.9])
def test_a_damaged_basis_texture_is_an_error(real_root, glb, place):
    content = bytearray((real_root / "scenes" / "two_rooms.basis.glb").read_bytes())
    json_size = int.from_bytes(content[12:16], "little")
    view = json.loads(content[20:][:json_size])["bufferViews"][0]
    start = 28 + json_size + view.get("byteOffset", 0) + int(place * view["byteLength"])
    content[start : start + 64] = bytes(64)
    glb.write_bytes(content)
    with pytest.raises(UserError, match="texture 0 cannot be read"):
        build_scene(read_mesh(glb))
