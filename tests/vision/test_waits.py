"""How often pictures make the host wait, on the make-believe GPU."""

import h5py
import numpy as np
import pytest
import torch

from habitat_sdb.configs.data import DataConfig
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.folder import DataFolder, open_data
from habitat_sdb.vision import panoramas
from habitat_sdb.vision.augmentation import AugmentationSeeds
from habitat_sdb.vision.objects import CroppedObjects, StoredObjects
from habitat_sdb.vision.panoramas import Panoramas
from habitat_sdb.vision.stored import StoredFeatures
from tests.helpers import CPU
from tests.pretend_gpu import GPU, pretend_gpu
from tests.vision.labelled import HOUSE

SMALL = {"houses": "demo", "width": 8, "height": 8, "encoder": "colours"}


@pytest.fixture(scope="module")
def demo():
    data = open_data(DataConfig(), "demo")
    return data, [data.house(scan) for scan in data.scans()[:3]]


@pytest.fixture
def waits(demo, tmp_path, monkeypatch):
    """Batches hold two panoramas, so that a wait for each batch would show."""
    monkeypatch.setenv("HABITAT_SDB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(panoramas._BATCH_PIXELS, "cuda", 2 * 36 * 8 * 8)
    with monkeypatch.context() as patches, pretend_gpu(patches) as waits:
        yield waits


def counted(waits, work):
    """Returns the waits in `work`, but for the copies of a scene as it loads."""
    waits.clear()
    work()
    return sum(count for line, count in waits.items() if not str(line).startswith("vision/scene.py"))


def test_preloading_waits_once_a_house_and_then_nothing_does(demo, waits):
    data, houses = demo
    scans = [house.scan for house in houses[:2]]
    node_B = torch.arange(len(houses[0]) + len(houses[1]), device=GPU)
    drawn, cached, lazy = (Panoramas(VisionConfig(**SMALL), data, houses, GPU) for _ in range(3))
    assert counted(waits, lambda: drawn.preload(scans)) == 2
    assert counted(waits, lambda: cached.preload(scans)) == 0
    assert counted(waits, lambda: (drawn.preload(scans), drawn.class_logits(node_B, preloaded=True))) == 0
    assert counted(waits, lambda: lazy.features(node_B)) == 1
    for source in (drawn, cached):
        assert torch.equal(source.features(node_B, preloaded=True), lazy.features(node_B))


@pytest.mark.parametrize("pixels", [False, True])
def test_an_augmented_step_waits_once(pixels, demo, waits):
    source = Panoramas(VisionConfig(augment=True, pixels=pixels, **SMALL), *demo, GPU)
    node_B = torch.tensor([25, 0, 14, 3, 20, 1, 9], device=GPU)
    seeds = AugmentationSeeds(node_B + 5, node_B % 3)
    assert counted(waits, lambda: source.features(node_B, seeds)) == 1
    alone = source.features(node_B[2:3], AugmentationSeeds(seeds.seed_N[2:3], seeds.hops_N[2:3]))
    torch.testing.assert_close(source.features(node_B, seeds)[2:3].cpu(), alone.cpu())


def test_preloaded_objects_need_no_wait(demo, waits):
    data, houses = demo
    vision = VisionConfig(objects="reverie", **SMALL)
    expected = CroppedObjects(vision, data, houses, Panoramas(vision, data, houses, CPU), CPU)
    objects = CroppedObjects(vision, data, houses, Panoramas(vision, data, houses, GPU), GPU)
    node_B = len(houses[0]) + torch.arange(len(houses[1]), device=GPU)
    objects.preload([houses[1].scan])
    assert counted(waits, lambda: objects.class_logits(node_B, preloaded=True)) == 0
    features_BOD = objects.observe(node_B, preloaded=True)[0].cpu()
    assert features_BOD.any() and torch.equal(features_BOD, expected.observe(node_B.cpu())[0])


def test_stored_features_and_their_class_logits_need_no_wait(waits, tmp_path):
    values = np.random.default_rng(0).normal(size=(4, 36, 1768)).astype(np.float32)
    with h5py.File(tmp_path / "views.hdf5", "w") as views, h5py.File(tmp_path / "objects.hdf5", "w") as found:
        for viewpoint, values_VD in zip(HOUSE.viewpoints, values, strict=True):
            views[f"room_{viewpoint}"] = values_VD
            attributes = found.create_dataset(f"room_{viewpoint}", data=values_VD[:2]).attrs
            attributes.update(obj_ids=["1", "2"], sizes=np.ones((2, 2)), directions=np.ones((2, 2)))
    vision = VisionConfig(source=str(tmp_path / "views.hdf5"), objects=str(tmp_path / "objects.hdf5"))
    features, objects = (
        kind(vision, DataFolder(DataConfig()), [HOUSE], GPU) for kind in (StoredFeatures, StoredObjects)
    )
    node_B = torch.arange(4, device=GPU)
    waits.clear()
    features.preload(["room"])
    objects.preload(["room"])
    views_BVD = torch.cat([features.features(node_B, preloaded=True), features.class_logits(node_B, True)], 2)
    objects_BOD = torch.cat([objects.observe(node_B, preloaded=True)[0], objects.class_logits(node_B, True)], 2)
    assert not waits
    assert (views_BVD.cpu().numpy() == values).all() and (objects_BOD.cpu().numpy() == values[:, :2]).all()
