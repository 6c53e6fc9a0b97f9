import json
import os

import numpy as np
import pytest
import torch

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.configs.loading import load_config
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.vision.lmdb_features import PatchTokens
from habitat_sdb.vision.objects import StoredObjects
from tests.helpers import CPU, random_house, seeded, write_lmdb, write_patch_tokens

STORE = "MP3D_eva_clip_g_can.lmdb"
HOUSE = random_house(0, size=8)


def open_tokens(root):
    return PatchTokens(VisionConfig(source=STORE), DataFolder(DataConfig([str(root)])), [HOUSE], CPU)


def test_each_candidate_gets_the_tokens_that_the_reference_gives_it(tmp_path):
    records, listed = write_patch_tokens(tmp_path, [HOUSE])
    # The reference's simulator may put a neighbour in another view than ours.
    moved = next(iter(listed["house0_v0"].values()))
    moved[0] = min(set(range(36)) - {entry[0] for entry in listed["house0_v0"].values()})
    (tmp_path / "R2R" / "annotations" / "scanvp_candidates.json").write_text(json.dumps(listed))
    first, second = open_tokens(tmp_path), open_tokens(tmp_path)
    tokens = second.features(torch.arange(len(HOUSE)))
    assert tokens.shape == (8, *first.shape) and tokens.dtype == torch.float16
    for source, target, view in zip(HOUSE.edges.source_E, HOUSE.edges.target_E, HOUSE.edges.view_E, strict=True):
        key = f"house0_v{source}"
        assert np.array_equal(tokens[source, view], records[key][listed[key][f"v{target}"][1]])


@pytest.mark.parametrize(
    ("fault", "message"),
    [("short", "is truncated"), ("text", "not an LMDB store"), ("index", "lacks a neighbour"), ("empty", "data.mdb")],
)
def test_a_damaged_download_is_named(fault, message, tmp_path):
    write_patch_tokens(tmp_path, [HOUSE])
    file = tmp_path / "R2R" / "features" / STORE / "data.mdb"
    {
        "short": lambda: os.truncate(file, file.stat().st_size // 2),
        "text": lambda: file.write_text("<html>" * 5000),
        "index": lambda: (tmp_path / "R2R" / "annotations" / "scanvp_candidates.json").write_text("{}"),
        "empty": file.unlink,
    }[fault]()
    with pytest.raises(UserError, match=message):
        open_tokens(tmp_path)


def test_a_policy_that_reads_features_is_refused_tokens():
    with pytest.raises(UserError, match="tokens, which this policy cannot read"):
        load_config("duet_r2r", [f"vision.source={STORE}"])


def test_scalevlns_objects_have_the_references_directions_and_sizes(tmp_path):
    features = seeded("objects", (2, 1768)).numpy()
    record = {"fts": features, "obj_ids": ["7", "12"], "centers": np.array([[0.5, -0.1], [2.0, 0.2]])}
    record["bboxes"] = np.array([[10, 20, 64, 120], [0, 0, 320, 48]])
    store = write_lmdb(tmp_path / "obj_gtmax_timm_imagenet_vitb16", {"house0_v3": record})
    objects = StoredObjects(VisionConfig(objects=str(store)), DataFolder(DataConfig()), [HOUSE], CPU)
    found, boxes = objects.observe(torch.tensor([3, 0]))
    assert np.array_equal(found[0], features[:, :768]) and not boxes[1].any()
    torch.testing.assert_close(boxes[0], torch.tensor([[0.5, -0.1, 0.25, 0.1], [2.0, 0.2, 0.1, 0.5]]))
    assert [listed.object_id for listed in objects.listed[3]] == ["7", "12"]
