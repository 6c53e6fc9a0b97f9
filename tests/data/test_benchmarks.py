import gzip
import json
import math
import shutil
import tarfile

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.configs.schema import MetricOptions
from habitat_sdb.data.angles import wrap
from habitat_sdb.data.benchmarks.splits import read_episodes
from habitat_sdb.data.boxes import read_boxes
from habitat_sdb.data.episodes import Episode, PredictedObject, Target, is_inside, resample_goal
from habitat_sdb.data.folder import DataFolder, open_data
from habitat_sdb.data.houses import House
from habitat_sdb.envs.metrics import score_episodes
from habitat_sdb.envs.nav_graphs import NavGraphs
from tests.helpers import CPU


@pytest.mark.parametrize(
    ("split", "count"), [("train", 10_290), ("val_seen", 1423), ("val_unseen", 3521), ("test", 6292)]
)
def test_reverie_has_its_published_counts(real_data, split, count):
    episodes = read_episodes(real_data, "reverie", split)
    assert len(episodes) == count and all(bool(episode.target) == (split != "test") for episode in episodes)


def test_every_published_form_loads(real_root, real_data, tmp_path):
    extra = DataFolder(DataConfig([str(real_root)], annotations=str(real_root / "extra")))
    seen = read_episodes(real_data, "r2r", "val_seen")
    assert set(read_episodes(extra, "r2r", "val_seen")) == set(seen)
    assert set(read_episodes(extra, "r2r", "val_unseen_instr_100")) < set(read_episodes(real_data, "r2r", "val_unseen"))
    assert read_episodes(extra, "rxr", "example", ["en"])[0].instr_id == "26"
    with pytest.raises(UserError, match="no episodes in te"):
        read_episodes(extra, "rxr", "example", ["te"])

    merged = read_boxes(real_root / "datasets" / "reverie" / "BBoxes.json.gz")
    assert read_boxes(real_root / "extra" / "REVERIE_BBox.tar.xz") == merged
    with tarfile.open(real_root / "extra" / "REVERIE_BBox.tar.xz") as archive:
        for member in [archive.next() for _ in range(20)]:
            (tmp_path / member.name.rpartition("/")[2]).write_bytes(archive.extractfile(member).read())
    assert read_boxes(tmp_path).items() < merged.items()


def test_habitats_r2r_goes_back_onto_the_graph(real_root, real_data, tmp_path):
    folder = tmp_path / "datasets" / "vln" / "mp3d" / "r2r" / "v1" / "val_seen"
    folder.mkdir(parents=True)
    shutil.copy(real_root / "extra" / "R2R_VLNCE_v1-3_val_seen.json.gz", folder / "val_seen.json.gz")
    ours = read_episodes(
        DataFolder(DataConfig([str(tmp_path), str(real_root)], annotations=str(folder.parent))), "r2r", "val_seen"
    )
    original = {episode.instr_id: episode for episode in read_episodes(real_data, "r2r", "val_seen")}
    # This path starts between two viewpoints that are 0.33 m apart, and either leads on to the rest of it.
    assert len(ours) == 778 and {e.instr_id[:-2] for e in ours if e.path != original[e.instr_id].path} == {"2240"}
    assert max(abs(wrap(e.heading - original[e.instr_id].heading)) for e in ours) < math.radians(16)


def test_duets_data_folder_is_used_where_it_lies(tmp_path):
    demo, root = open_data(DataConfig(), "demo").roots[0], tmp_path / "datasets"
    shutil.copytree(demo / "connectivity", root / "R2R" / "connectivity")
    shutil.copytree(demo / "datasets" / "reverie", root / "REVERIE" / "annotations")
    shutil.copytree(demo / "datasets" / "soon", root / "SOON" / "annotations" / "bert_enc")
    (train := root / "REVERIE" / "annotations" / "REVERIE_train.json").rename(train.with_stem("REVERIE_train_enc"))
    for given_root in (root, tmp_path):
        for name in ("reverie", "soon"):
            expected = read_episodes(open_data(DataConfig(), "demo"), f"demo_{name}", "train")
            assert read_episodes(DataFolder(DataConfig([str(given_root)])), name, "train") == expected


def test_a_bad_line_is_named(tmp_path):
    demo = open_data(DataConfig(), "demo").roots[0]
    lines = (
        gzip.decompress((demo / "datasets" / "rxr" / "rxr_val_seen_guide.jsonl.gz").read_bytes()).decode().splitlines()
    )
    data = DataFolder(DataConfig([str(demo)], annotations=str(tmp_path)))
    (file := tmp_path / "rxr_mine_guide.jsonl").write_text("\r\n".join(lines[:3]) + "\r\n\r\n", "utf-8-sig")
    assert [e.instruction for e in read_episodes(data, "rxr", "mine", ["te"])] == [json.loads(lines[2])["instruction"]]
    file.write_text("\n".join(lines[:3])[:-9], "utf-8")
    with pytest.raises(UserError, match="line 3, is truncated"):
        read_episodes(data, "rxr", "mine")


points = st.tuples(st.integers(0, 8), st.integers(-4, 4))


@given(st.lists(points, min_size=4, max_size=4), st.lists(points, min_size=20, max_size=20))
def test_outlines_hold_the_points_that_shapely_says(corners, probes):
    polygon = shapely.Polygon(corners)
    for probe in probes if polygon.is_valid else ():
        assert is_inside(corners, probe, unwrap=False) == polygon.contains(shapely.Point(probe))


LINE = House(
    "line", list("abcdefg"), np.outer(2.0 * np.arange(7), [1, 0, 0]), np.abs(np.arange(7)[:, None] - np.arange(7)) == 1
)
ACROSS_NORTH = ((6.2, 0.1), (0.1, 0.1), (0.1, -0.1), (6.2, -0.1))
SOON = Episode("0_0", "line", "", 0.0, (3, 4, 5, 6), Target((0, 6), (None, None), (ACROSS_NORTH,) * 2))


def test_soon_takes_the_goal_stopped_on_and_only_the_papers_protocol_keeps_its_bugs():
    graphs = NavGraphs([LINE], CPU)
    trajectory, predicted_objects = (
        graphs.nodes(["line"], [[3, 4, 3, 2, 1, 0]])[0],
        {"0_0": PredictedObject(direction=(0.0, 0.0))},
    )
    for rules, expected in ((MetricOptions(), (1, 1, 1, 0.6)), (MetricOptions(soon_as_published=True), (1, 0, 0, 0.6))):
        scores = score_episodes(graphs, [SOON], trajectory, predicted_objects, rules)
        assert [scores[key].item() for key in ("sr", "osr", "rgs", "spl")] == pytest.approx(expected)


def test_training_draws_every_goal_and_heading():
    drawn = [resample_goal(SOON, LINE, np.random.default_rng(seed)) for seed in range(10)]
    assert {e.path for e in drawn} == {(3, 4, 5, 6), (3, 2, 1, 0)} and len({e.heading for e in drawn}) == 10
    detour = Episode("0_0", "line", "", 0.0, (3, 2, 3, 4))
    assert resample_goal(detour, LINE, None) == detour and resample_goal(
        detour, LINE, np.random.default_rng(), True
    ).path == (3, 4)
