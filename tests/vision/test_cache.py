"""The cache of scenes, features and digests serves only what today's code would make."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numba
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from habitat_sdb.bench.rooms import rooms_file
from habitat_sdb.common import disk_cache
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.houses import unconnected_house
from habitat_sdb.vision import cache as picture_cache
from habitat_sdb.vision.encoders import ColourEncoder, TimmEncoder
from habitat_sdb.vision.meshes.formats import read_mesh
from habitat_sdb.vision.panoramas import Panoramas
from habitat_sdb.vision.raster import cpu
from habitat_sdb.vision.rays import Rays
from habitat_sdb.vision.rooms import camera_positions
from habitat_sdb.vision.scene import Scene, build_scene
from habitat_sdb.vision.sources import builtin
from habitat_sdb.vision.sources.base import CameraPose
from tests.helpers import CPU, psnr, save_tiny_encoder
from tests.vision.labelled import HOUSE, write_room

GOLDEN = Path(__file__).parents[1] / "assets" / f"pictures_version_{picture_cache.PICTURE_VERSION}.safetensors"
LEFT_FREE = disk_cache._DISK_LEFT_FREE
NEW_VERSION = "Pictures have changed. Raise PICTURE_VERSION, and write its golden file with `write_golden`."


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HABITAT_SDB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(disk_cache, "_SETTLED_NS", 0)
    return tmp_path / "cache" / "derived"


def open_room(root, **settings):
    vision = VisionConfig(width=12, height=8, encoder="colours", **settings)
    return Panoramas(vision, DataFolder(DataConfig([str(root)])), [HOUSE], CPU)


def room_features(root):
    # With no budget, no scene stays in memory from one call to the next.
    panoramas = open_room(root, scene_memory_gb=0)
    panoramas.preload([HOUSE.scan])
    return panoramas.features(torch.arange(len(HOUSE)))


DAMAGE = {
    "half zeroed": lambda content: content[: len(content) // 2].ljust(len(content), b"\0"),
    "one bit": lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
    "truncated": lambda content: content[:-5],
    "empty": lambda content: b"",
    "not text": lambda content: b"\xff" * len(content),
}


@pytest.mark.parametrize("damage", [*DAMAGE.values(), lambda c: c.replace(b"F32", b"I32", 1)], ids=[*DAMAGE, "type"])
def test_a_damaged_scene_is_built_again_and_mended(damage, cache, tmp_path, monkeypatch):
    expected = room_features(write_room(tmp_path, "glb"))
    (scene,) = (cache / "scenes").iterdir()
    scene.write_bytes(damage(scene.read_bytes()))
    built = []
    monkeypatch.setattr(builtin, "read_mesh", lambda path: built.append(path) or read_mesh(path))
    for _ in range(2):
        shutil.rmtree(cache / "features")
        assert torch.equal(room_features(tmp_path), expected) and len(built) == 1


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_digest_is_worked_out_again(damage, cache, tmp_path):
    (tmp_path / "features.tsv").write_text("features")
    expected = disk_cache.content_digest([tmp_path / "features.tsv"])
    (memo,) = (cache / "digests").iterdir()
    memo.write_bytes(damage(memo.read_bytes()))
    assert disk_cache.content_digest([tmp_path / "features.tsv"]) == expected


def test_another_viewpoints_features_are_not_served(cache, tmp_path):
    expected = room_features(write_room(tmp_path, "glb"))
    (folder,) = (cache / "features").iterdir()
    shutil.copy(folder / "0", folder / "1")
    assert torch.equal(room_features(tmp_path), expected)


def test_a_new_version_of_the_pictures_shares_no_entry(cache, tmp_path, monkeypatch):
    room_features(write_room(tmp_path, "glb"))
    monkeypatch.setattr(picture_cache, "PICTURE_VERSION", picture_cache.PICTURE_VERSION + 1)
    room_features(tmp_path)
    assert [len(list((cache / kind).iterdir())) for kind in ("scenes", "features")] == [2, 2]


def test_a_cache_that_cannot_be_written_stops_nothing(cache, tmp_path, monkeypatch):
    expected = room_features(write_room(tmp_path, "glb"))
    # Permissions do not hold for root, but nobody can make a folder inside a file.
    (tmp_path / "file").touch()
    monkeypatch.setenv("HABITAT_SDB_CACHE", str(tmp_path / "file" / "cache"))
    assert torch.equal(room_features(tmp_path), expected)
    assert read_mesh(rooms_file(500, 8)).surfaces


@pytest.mark.parametrize(("free_gb", "is_kept"), [(20, True), (4, False)])
def test_the_cache_leaves_room_on_the_disk_but_not_a_share_of_a_large_one(free_gb, is_kept, cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "_DISK_LEFT_FREE", LEFT_FREE)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=4000 * 2**30, free=free_gb * 2**30))
    disk_cache.write_checked(["entry"], b"content")
    assert (disk_cache.read_checked(["entry"]) == b"content") == is_kept


def test_features_first_used_in_inference_mode_can_be_filled_outside_it(cache, tmp_path):
    expected = room_features(write_room(tmp_path, "glb"))
    with torch.inference_mode():
        panoramas = open_room(tmp_path)
    assert torch.equal(panoramas.features(torch.arange(len(HOUSE))), expected)


def test_kernels_compile_where_numba_has_no_folder_for_its_cache(monkeypatch):
    monkeypatch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])
    assert cpu._jit(lambda value: value + 1)(1) == 2


def golden_scene():
    return build_scene(read_mesh(rooms_file(500, 8)))


def draw_scene(scene):
    renderer = builtin.BuiltinRenderer(lambda scan: rooms_file(500, 8), CPU, budget_gb=0)
    renderer._load = lambda house: scene
    pose = CameraPose(unconnected_house("rooms", camera_positions(1)), 0)
    return renderer.look([pose], Rays.of_views(12, 8, 60, CPU))[0]


def golden_pictures(folder):
    write_room(folder, "obj", "skybox_strips")
    pictures = {source: open_room(folder, source=source).pixels(np.array([0]))[0] for source in ("mesh", "skybox")}
    return pictures | {"rooms": draw_scene(golden_scene())}


def golden_features(folder, views):
    vision = VisionConfig(encoder=str(save_tiny_encoder(folder / "encoder")), width=12, height=8, crop=0.9)
    return {"colours": ColourEncoder()(views[12:15]), "prepared": TimmEncoder(vision).prepare(views[12:13])}


def write_golden(folder):
    pictures = golden_pictures(folder)
    tensors = pictures | golden_features(folder, pictures["rooms"]) | golden_scene()._asdict()
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, GOLDEN)


def test_this_version_of_the_pictures_is_unchanged(cache, tmp_path):
    golden = load_file(GOLDEN)
    for name, views in golden_pictures(tmp_path).items():
        assert psnr(views, golden[name]) > 50, NEW_VERSION
    for name, values in golden_features(tmp_path, golden["rooms"]).items():
        assert torch.allclose(values, golden[name], atol=0.02), NEW_VERSION
    cached_scene = Scene(*(golden[field] for field in Scene._fields))
    assert psnr(draw_scene(cached_scene), golden["rooms"]) > 50, NEW_VERSION
