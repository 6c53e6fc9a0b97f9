import shutil

import numpy as np
import pytest

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.data.benchmarks.splits import read_episodes
from habitat_sdb.data.folder import DataFolder, open_data
from habitat_sdb.data.generated.builder import build_house
from habitat_sdb.data.generated.stand_ins import room_types
from habitat_sdb.vision.meshes.formats import read_mesh


def blocked(corners, start, end):
    """Whether a triangle that faces `start` lies across the segment (Moller-Trumbore)."""
    first, second, offset = corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0], start - corners[:, 0]
    across, lifted = np.cross(end - start, second), np.cross(offset, first)
    scale = (first * across).sum(1)
    u, v, along = (offset * across).sum(1), lifted @ (end - start), (second * lifted).sum(1)
    return ((scale > 1e-9) & (u > 0) & (v > 0) & (u + v < scale) & (along > 0) & (along < scale)).any()


@pytest.mark.parametrize("scan", ["17DRP5sb8fy", "8194nk5LbLH", "zsNo4HB9uLZ", "EU6Fwq7SyZv"])
def test_stand_ins_leave_the_real_edges_open(real_data, scan):
    house, types = real_data.house(scan), room_types(real_data)[scan]
    rooms = [types.get(viewpoint, "other room") for viewpoint in house.viewpoints]
    corners = np.concatenate([surface.corners_T33 for surface in build_house(house, rooms, np.random.default_rng(0))])
    edges = [blocked(corners, *house.position_N3[edge]) for edge in np.argwhere(house.joined_NN)]
    far = np.argwhere(house.distance_NN > 10)[::10]
    assert np.mean(edges) < 0.02 and np.mean([blocked(corners, *house.position_N3[pair]) for pair in far]) > 0.7


def test_stand_ins_are_used_only_when_asked_for(real_root, tmp_path, cli):
    (tmp_path / "connectivity").mkdir()
    shutil.copy(real_root / "connectivity" / "8194nk5LbLH_connectivity.json", tmp_path / "connectivity")
    shutil.copytree(real_root / "labels", tmp_path / "labels", copy_function=shutil.copyfile)
    assert cli("data", "stand-ins", "--data", tmp_path)[0] == 0
    data = DataFolder(DataConfig(roots=[str(tmp_path)]))
    assert sum(len(surface.uv_T32) for surface in read_mesh(data.scene("stand_ins", "8194nk5LbLH")).surfaces) > 100
    with pytest.raises(UserError, match=r"8194nk5LbLH\.glb is not in .*mp3d"):
        data.scene("matterport3d", "8194nk5LbLH")
    disguised = DataFolder(DataConfig(scenes=str(tmp_path / "scene_datasets" / "stand_ins")))
    with pytest.raises(UserError, match="is a generated house"):
        disguised.scene("matterport3d", "8194nk5LbLH")


def test_demo_splits_do_not_leak():
    data = open_data(DataConfig(), "demo")
    train, seen, unseen = (read_episodes(data, "demo", split) for split in ("train", "val_seen", "val_unseen"))
    assert {e.scan for e in seen} == {e.scan for e in train}
    assert {e.scan for e in unseen}.isdisjoint(e.scan for e in train)
    assert {(e.scan, e.path) for e in seen}.isdisjoint((e.scan, e.path) for e in train)


def test_a_damaged_demo_is_generated_again(tmp_path, monkeypatch):
    from habitat_sdb.data.generated import demo

    def write_demo(root):
        (root / "datasets").mkdir(exist_ok=True)
        (root / "datasets" / "split.json").write_text("[1, 2]")
        written.append(root)

    written = []
    monkeypatch.setenv("HABITAT_SDB_CACHE", str(tmp_path))
    monkeypatch.setattr(demo, "write_demo", write_demo)
    assert demo.demo_folder() == demo.demo_folder() and len(written) == 1
    (written[0] / "datasets" / "split.json").write_text("[1, 0]")
    assert (demo.demo_folder() / "datasets" / "split.json").read_text() == "[1, 2]"
