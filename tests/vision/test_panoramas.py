import os
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from habitat_sdb.bench.rooms import rooms_file
from habitat_sdb.common import disk_cache
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.folder import DataFolder, open_data
from habitat_sdb.data.houses import unconnected_house
from habitat_sdb.vision.augmentation import AugmentationSeeds
from habitat_sdb.vision.panoramas import Panoramas
from habitat_sdb.vision.rays import Rays
from habitat_sdb.vision.rooms import camera_positions
from habitat_sdb.vision.sources import builtin
from habitat_sdb.vision.sources.base import CameraPose
from habitat_sdb.vision.sources.scene_lru import SceneLru
from tests.helpers import CPU, psnr, save_tiny_encoder
from tests.vision.labelled import HOUSE, write_room

SMALL = {"width": 16, "height": 16, "encoder": "colours"}


@pytest.fixture
def demo_data():
    return open_data(DataConfig(), "demo")


@pytest.fixture
def empty_cache(demo_data, tmp_path, monkeypatch):
    monkeypatch.setenv("HABITAT_SDB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "derived"


def open_demo(data, **settings):
    return Panoramas(
        VisionConfig(houses="demo", **SMALL | settings), data, [data.house(s) for s in data.scans()[:4]], CPU
    )


def test_a_tight_budget_changes_no_feature_and_holds_one_house(demo_data, empty_cache, monkeypatch):
    monkeypatch.setenv("HABITAT_SDB_CACHE_GB", "0")
    batches = torch.randint(36, (5, 6), generator=torch.Generator().manual_seed(0))
    expected = open_demo(demo_data).features(batches.flatten())
    tight, held, load = open_demo(demo_data, scene_memory_gb=0), [], builtin.BuiltinRenderer._load
    monkeypatch.setattr(builtin.BuiltinRenderer, "_load", lambda s, h: held.append(s.scene_lru.bytes) or load(s, h))
    torch.testing.assert_close(torch.cat([tight.features(batch) for batch in batches]), expected)
    assert 4 <= len(held) <= 8 and not any(held) and not list(empty_cache.rglob("*"))


def test_the_next_houses_load_in_the_background_within_the_budget():
    scene_lru, threads = SceneLru(budget=35), {}

    def loader(key):
        return lambda: threads.update({key: threading.current_thread()}) or SimpleNamespace(bytes=10)

    scene_lru.get("a", loader("a"))
    scene_lru.prefetch({key: loader(key) for key in "bcde"})
    scene_lru._loader.submit(int).result()
    assert set(threads) == set("abcd") and scene_lru.bytes == 30 and scene_lru.evicting
    assert scene_lru.get("d", None).bytes == 10 and threads["d"] is not threading.current_thread()


def test_scenes_and_features_come_from_disk_and_damage_is_redone(demo_data, empty_cache, monkeypatch):
    nodes = torch.arange(5)
    expected = open_demo(demo_data).features(nodes)
    monkeypatch.setattr(builtin, "read_mesh", None)
    entries = sorted(path for path in (empty_cache / "features").rglob("*") if path.is_file())
    entries[0].write_bytes(bytes(entries[0].stat().st_size))
    entries[1].write_bytes(b"")
    again, drawn = open_demo(demo_data), []
    monkeypatch.setattr(again, "pixels", lambda n, v, real=again.pixels: drawn.extend(n) or real(n, v))
    torch.testing.assert_close(again.features(nodes), expected)
    assert drawn == [0, 1]


def test_no_change_to_scene_camera_or_weights_serves_a_stale_feature(tmp_path, empty_cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "_SETTLED_NS", 0)
    data, encoder = DataFolder(DataConfig([str(write_room(tmp_path, "obj"))])), save_tiny_encoder(tmp_path / "encoder")
    seen = []

    def is_new(**settings):
        vision = VisionConfig(**SMALL | {"encoder": str(encoder)} | settings)
        seen.append(Panoramas(vision, data, [HOUSE], CPU).features(torch.tensor([0])))
        return not any(torch.equal(seen[-1], earlier) for earlier in seen[:-1])

    assert is_new() and not is_new()
    assert is_new(vfov_deg=70) and is_new(width=24) and is_new(width=24, crop=0.8) and is_new(blank=True)
    save_tiny_encoder(encoder, seed=1)
    assert is_new()
    texture = next(tmp_path.rglob("room_000.jpg"))
    before = texture.stat()
    Image.new("RGB", (8, 8), "red").save(texture)
    texture.write_bytes(texture.read_bytes().ljust(before.st_size, b"\0"))
    os.utime(texture, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert is_new()


def test_a_full_cache_drops_only_what_has_long_been_unused(empty_cache, monkeypatch):
    monkeypatch.setenv("HABITAT_SDB_CACHE_GB", str(25 / 2**30))

    def keep(name):
        disk_cache._allowance.clear()
        disk_cache.keep(disk_cache.entry(name), 10, lambda path: path.write_bytes(bytes(10)))
        return "".join(sorted(path.name for path in empty_cache.iterdir()))

    assert [keep(name) for name in "abc"] == ["a", "ab", "ab"]
    os.utime(empty_cache / "b", (time.time() - 8 * 86400,) * 2)
    assert keep("c") == "ac"


def test_textures_are_held_no_finer_than_the_camera_can_use():
    house, rays = unconnected_house("rooms", camera_positions(12, seed=3)), Rays.of_views(8, 8, 60, CPU)
    views, sizes = [], []
    for budget, detail in enumerate((None, rays.pixels_per_radian), 1):
        renderer = builtin.BuiltinRenderer(lambda scan: rooms_file(50_000, 512), CPU, budget, detail)
        views.append(renderer.look([CameraPose(house, viewpoint) for viewpoint in range(12)], rays))
        sizes.append(renderer.scene_lru.bytes)
    assert sizes[1] < sizes[0] / 2 and psnr(*views) > 60


@pytest.mark.parametrize("source", ["mesh", "skybox"])
def test_augmented_steps_differ_keep_their_episodes_look_and_touch_no_cache(source, tmp_path, empty_cache):
    data = DataFolder(DataConfig([str(write_room(tmp_path, "glb", "skybox_strips"))]))

    def opened(**settings):
        return Panoramas(VisionConfig(source=source, augment=True, **SMALL | settings), data, [HOUSE], CPU)

    seeds, here = AugmentationSeeds(torch.arange(12) // 2, torch.arange(12) % 2 * 2), torch.zeros(12, dtype=torch.long)
    for only in ({"lighting": 0, "colour": 0}, {"jitter_m": 0, "jitter_deg": 0}):
        panoramas = opened(**only)
        assert len(panoramas.features(here, seeds).unique(dim=0)) == 12
    assert not panoramas._known.any() and not (empty_cache / "features").exists()
    mean_colour = panoramas.pixels(here.numpy(), seeds).float().mean((1, 2, 3))
    assert (mean_colour[::2] - mean_colour[1::2]).abs().mean() < 0.4 * mean_colour[::2].diff(dim=0).abs().mean()
    plain = opened(lighting=0, colour=0, jitter_m=0, jitter_deg=0)
    assert torch.equal(
        plain.pixels(np.array([0]), AugmentationSeeds(here[:1], here[:1])), opened().pixels(np.array([0]))
    )
