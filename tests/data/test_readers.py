"""Every reader that we wrote, on spoilt files: it gives a result or a UserError, and nothing else."""

import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import read_records
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.configs.loading import load_config
from habitat_sdb.data.benchmarks.splits import read_episodes
from habitat_sdb.data.boxes import read_boxes
from habitat_sdb.data.categories import Categories
from habitat_sdb.data.folder import open_data
from habitat_sdb.data.houses import read_house
from habitat_sdb.data.predictions import Predictions, read_predictions, write_predictions
from habitat_sdb.runs.checkpoint import Checkpoint, save_checkpoint
from habitat_sdb.runs.progress import Progress
from habitat_sdb.vision.feature_files import open_feature_file, write_feature_file
from habitat_sdb.vision.meshes.formats import read_mesh
from habitat_sdb.vision.sources.skybox import check_photograph
from tests.helpers import tiny_model
from tests.vision import labelled

SPLITS = {"demo": "val_seen", "demo_reverie": "val_seen", "demo_soon": "val_unseen_house", "demo_rxr": "val_seen"}
ODD = st.sampled_from(
    [None, True, -1, 0, 1.5, 10**30, float("nan"), "", "x", "../x", "\ud800", [], [[]], [None], {}, {"a": 1}]
)


def decoded_mesh(path):
    return [surface.texture.decoded() for surface in read_mesh(path).surfaces]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """By name: a sound file, and its reader."""
    folder, data, found = tmp_path_factory.mktemp("samples"), open_data(DataConfig(), "demo"), {}

    def add(name, read, content=None):
        if content is not None:
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        read(folder / name)
        found[name] = folder / name, read, (folder / name).read_bytes()

    for dataset, split in SPLITS.items():
        add(
            f"{dataset}.json",
            lambda p, d=dataset: read_episodes(data, d, str(p)),
            read_records(data.annotations(dataset, split), dict)[:2],
        )
        episodes, file = read_episodes(data, dataset, split)[:2], folder / "written.json"
        write_predictions(file, dataset, Predictions({e.instr_id: e.path for e in episodes}), episodes, data)
        add(
            f"{dataset}_predictions.json",
            lambda p, e=episodes: read_predictions(p, e, data, False),
            read_records(file, dict),
        )
    x, y, z = data.house("demo00").position_N3[0]
    start = {
        "trajectory_id": 1,
        "scene_id": "demo00.glb",
        "start_position": [x, z - 1.5, -y],
        "start_rotation": [0, 0, 0, 1],
    }
    add(
        "R2R_VLNCE_a.json",
        lambda p: read_episodes(data, "r2r", str(p)),
        {"episodes": [start | {"instruction": {"instruction_text": "Go."}}]},
    )
    add(
        "graph.json",
        lambda p: read_house("a", p).edges,
        (data.roots[0] / "connectivity" / "demo00_connectivity.json").read_text(),
    )
    add("boxes.json", read_boxes, {"a_b": {"7": {"visible_pos": [3], "bbox2d": [[1, 2, 3, 4]], "name": "vase"}}})
    add(
        "config.yaml",
        load_config,
        {"experiment": "demo", "train": {"lr": 0.1}, "sdb": {"cues": ["stability"]}, "policy": "goat"},
    )
    add("categories.tsv", lambda p: Categories(p)("vases"), "index\tname\tcategory\n1\tvase\tobjects\n")
    for name in ("features.tsv", "features.hdf5"):
        write_feature_file(folder / name, [("a", "b", np.ones((36, 1)))], (640, 480, 60), {})
        add(name, lambda p: "a_b" in (file := open_feature_file(p)).keys and file.read("a_b"))
    for name, write in (
        ("scene.glb", labelled.write_textured_glb),
        ("scene.obj", labelled.write_obj),
        ("scene.ply", labelled.write_coloured),
    ):
        write(folder / name)
        add(name, decoded_mesh)
    Image.new("RGB", (8, 8)).save(folder / "face.jpg")
    add("face.jpg", lambda p: check_photograph(p, False))
    save_checkpoint(folder / "run.safetensors", tiny_model("sdb.hypotheses=0"), Progress("central"))
    add("run.safetensors", lambda p: Checkpoint.open(p).tensors(""))
    return found


def spoilt(value, draw):
    """With one value, somewhere inside, replaced or dropped."""
    if not (isinstance(value, list | dict) and value and draw(st.integers(0, 9))):
        return draw(ODD)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if draw(st.integers(0, 9)):
        value[key] = spoilt(value[key], draw)
    else:
        del value[key]
    return value


STRUCTURED = [f"{dataset}{kind}.json" for dataset in SPLITS for kind in ("", "_predictions")]
STRUCTURED += ["R2R_VLNCE_a.json", "graph.json", "boxes.json", "config.yaml"]
OTHERS = [
    "categories.tsv",
    "features.tsv",
    "features.hdf5",
    "scene.glb",
    "scene.obj",
    "scene.ply",
    "face.jpg",
    "run.safetensors",
]


@pytest.mark.parametrize("name", STRUCTURED)
@settings(max_examples=60)
@given(data=st.data())
def test_a_wrong_value_is_never_a_crash(name, samples, data):
    path, read, sound = samples[name]
    path.write_text(json.dumps(spoilt(json.loads(sound), data.draw)))
    with suppress(UserError):
        read(path)


@pytest.mark.parametrize("name", [*STRUCTURED[::4], "config.yaml", *OTHERS])
@given(place=st.floats(0, 1), patch=st.binary(max_size=4), cut=st.booleans())
def test_damaged_bytes_are_never_a_crash(name, samples, place, patch, cut):
    path, read, sound = samples[name]
    start = int(place**3 * len(sound))
    path.unlink()
    path.write_bytes(sound[:start] + patch + (b"" if cut else sound[start + len(patch) :]))
    with suppress(UserError):
        read(path)


@given(features=st.integers(0, 2**31), width=st.integers(1, 9), suffix=st.sampled_from([".tsv", ".hdf5"]))
def test_features_come_back_exactly(tmp_path_factory, features, width, suffix):
    path, values = (
        tmp_path_factory.mktemp("trip") / f"f{suffix}",
        np.random.default_rng(features).normal(size=(36, width)),
    )
    write_feature_file(path, [("a", "b", values)], (640, 480, 60), {})
    assert (open_feature_file(path).read("a_b") == values.astype(np.float32)).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60)), "limit"),
        ("a: &a [*a]", "limit"),
        ("a: " + "[" * 50_000, "limit"),
        ("#" * 2**21, "limit"),
        ("seed: !!python/object/apply:os.getpid []", "Cannot read"),
        ("policy: {bert: '${oc.env:HOME}'}", "interpolation"),
        ("plugins: [this]", r"add plugins=\[this\]"),
    ],
    ids=range(7),
)
def test_a_strangers_config_is_refused_and_runs_nothing(text, message, tmp_path):
    (tmp_path / "theirs.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "theirs.yaml")


@pytest.mark.parametrize("how", ["../secret.png", "{outside}", "link.png", "script.png"])
def test_a_scene_reads_nothing_outside_its_folder_and_runs_nothing(how, tmp_path):
    Image.new("RGB", (2, 2)).save(outside := tmp_path / "secret.png")
    (scene := tmp_path / "scene").mkdir()
    (scene / "link.png").symlink_to(outside)
    Image.new("RGB", (2, 2)).save(scene / "script.png", "EPS")
    (scene / "a.mtl").write_text(f"newmtl m\nmap_Kd {how.format(outside=outside)}\n")
    (scene / "a.obj").write_text("mtllib a.mtl\nusemtl m\nv 0 0 0\nv 1 0 0\nv 0 1 0\nvt 0 0\nf 1/1 2/1 3/1\n")
    with pytest.raises(UserError, match="cannot be read"):
        read_mesh(scene / "a.obj")
