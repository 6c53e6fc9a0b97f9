"""`data add-scan` and `adapt`, and an added house in the other commands."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import habitat_sdb
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.data.benchmarks.splits import read_episodes
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.houses import House
from habitat_sdb.scans.edits import read_edits
from habitat_sdb.scans.episodes import ends_of, sample_episodes
from habitat_sdb.scans.plans import draw_floor_plans, labels_of
from habitat_sdb.scans.templates import describe_path
from habitat_sdb.vision.meshes.formats import read_mesh
from tests.scans.scanned import Y_UP, box, write_ply
from tests.small_runs import BRIEF, contents

# Two rooms with a door between them, and a third behind a shut door.
FLAT = np.concatenate(
    [
        box(0, 12, 0, 4, 0, 2.6)[:, ::-1],
        *(box(4.5, 4.6, *span, 0, 2.6) for span in ((0, 1.5), (2.5, 4))),
        box(9, 9.1, 0, 4, 0, 2.6),
        box(0, 1, 0, 2, 0, 0.5),
    ]
)
SHORT = ["train.iterations=2", "train.batch_size=2", "train.warmup=0"]


@pytest.fixture(scope="module")
def _added(tmp_path_factory, own_cache):
    folder = tmp_path_factory.mktemp("added")
    habitat_sdb.add_scan(write_ply(folder / "flat.ply", 100 * FLAT @ Y_UP.T), "home", data=folder / "mine", scale=0.01)
    return folder


@pytest.fixture
def add(_added, tmp_path, monkeypatch):
    """The command that added `home` to the folder `mine`, in a working folder of the test's own."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(_added, tmp_path, dirs_exist_ok=True)
    return ["data", "add-scan", "flat.ply", "--name", "home", "--data", "mine", "--scale", "0.01"]


@pytest.fixture
def own(add, tmp_path):
    return tmp_path / "mine" / "scene_datasets" / "added" / "home"


def home():
    return DataFolder(DataConfig(roots=["mine"])).house("home")


def records(split):
    with open(f"mine/datasets/added/home_{split}.json") as file:
        return json.load(file)


def edit(own, text, encoding="utf-8"):
    layout = (own / "edits.yaml").read_text().splitlines()[1]
    (own / "edits.yaml").write_text(f"{layout}\n{text}", encoding)


def test_a_mesh_becomes_an_upright_house_with_a_plan_and_generated_episodes(add, own, cli, tmp_path):
    before = contents(tmp_path)
    status, out, _ = cli(*add)
    assert status == 0 and "with y up" in out and "Left out, in grey" in out
    assert contents(tmp_path) == before

    (stored,), (source,) = (read_mesh(path).surfaces for path in (own / "home.glb", tmp_path / "flat.ply"))
    np.testing.assert_allclose(stored.corners_T33, FLAT, atol=1e-5)
    np.testing.assert_array_equal(stored.colours_T33, source.colours_T33)
    position = home().position_N3
    assert (position[:, 2] == 1.5).all() and position[:, 0].min() < 4.5 < position[:, 0].max() < 9
    colours = {colour for _, colour in Image.open(own / "floor_1.png").getcolors(1 << 24)}
    assert {(0x15, 0x65, 0xC0), (0x75, 0x75, 0x75)} <= colours

    train, held_out = records("train"), records("val")
    assert {record["generated"] for record in train + held_out} == {"template"}
    assert not {ends_of(r["path"]) for r in train} & {ends_of(r["path"]) for r in held_out}
    assert len(read_episodes(DataFolder(DataConfig(roots=["mine"])), "r2r", "home_val")) == len(held_out) > 0


def test_edits_name_rooms_mend_the_graph_and_add_instructions(add, own, cli):
    house = home()
    trained = {ends_of(record["path"]) for record in records("train")}
    west, east = (house.viewpoints[index] for index in np.argsort(house.position_N3[:, 0])[[0, -1]])
    shut_in = next(str(number) for number in range(99) if str(number) not in house.index)
    busiest = house.joined_NN.sum(1).argmax()
    cut = [house.viewpoints[index] for index in (busiest, house.joined_NN[busiest].argmax())]
    lines = [
        f"rooms:\n  café $x$: [{west}]\n  café $x$: [no]\n",
        "add_viewpoints:\n  no: [2.2, 2.1]\n",
        f"add_edges: [[{east}, {shut_in}]]\nremove_edges: [[{', '.join(cut)}]]\n",
        f"instructions:\n- {{start: {west}, goal: {shut_in}, text: Go to the far room.}}\n",
    ]
    edit(own, "".join(lines).replace("\n", "\r\n"), "utf-16")
    status, out, _ = cli(*add)
    assert status == 0 and "passes through the mesh" in out and "Left out" not in out

    house = home()
    assert house.position_N3[house.index["no"]].tolist() == [2.2, 2.1, 1.5] and house.joined_NN[house.index["no"]].any()
    assert not house.joined_NN[house.index[cut[0]], house.index[cut[1]]]
    assert not trained & {ends_of(record["path"]) for record in records("val")}
    typed, *generated = sorted(records("train") + records("val"), key=lambda record: "generated" in record)
    assert "generated" not in typed and ends_of(typed["path"]) == {west, shut_in}
    endings = [r["instructions"][0] for r in generated if r["path"][-1] in (west, "no")]
    assert endings and all(text.endswith("in the café $x$.") for text in endings)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("room: {a: [0]}", "unknown field `room`"),
        ("rooms:\n\ta: [0]", "line 3"),
        ("rooms: {a: [0], b: [0]}", "viewpoint 0 in two rooms"),
        ("rooms: &a {a: *a}", "alias"),
        ("remove_viewpoints: [99]", "names 99"),
        ("add_viewpoints: {far: [50, 50]}", "from any floor"),
        ("rooms:\n  kitchen: 0, 1", "as `kitchen: [0, 1, 2]`"),
        ("instructions: [{start: 0, goal: 0, text: Stay.}]", "instruction 1"),
    ],
)
def test_a_bad_edit_is_named_and_changes_nothing(add, own, refused, tmp_path, text, cause):
    edit(own, text)
    before = contents(tmp_path)
    message = refused(*add)
    assert "edits.yaml" in message and cause in message
    assert contents(tmp_path) == before


def test_no_other_work_is_replaced(add, own, refused, tmp_path):
    write_ply(tmp_path / "other.ply", 110 * FLAT @ Y_UP.T)
    other = [word.replace("flat", "other") for word in add]
    (tmp_path / "mine" / "connectivity" / "theirs_connectivity.json").write_text("[]")
    (own / "edits.yaml").write_text("rooms: {kitchen: [0]}")
    before = contents(tmp_path)
    assert "another mesh" in refused(*other)
    assert "written for other plans" in refused(*other, "--replace")
    assert "already a house called theirs" in refused(*add, "--name", "theirs", "--replace")
    assert "own copy" in refused(*add[:2], own / "home.glb", *add[3:], "--replace")
    assert "cannot name a house" in refused(*add, "--name", "../home")
    assert "centimetres" in refused(*add[:-2])
    assert contents(tmp_path) == before
    (own / "edits.yaml").unlink()
    assert "added with --spacing 2.2 --scale 0.01" in refused(*add, "--spacing", "4")
    (tmp_path / "mine" / "datasets" / "added" / "home_val.json").write_text("[]")
    assert "changed by hand" in refused(*add)


def test_templates_follow_the_turns_stairs_and_rooms():
    position = np.array([[0, 0, 0], [0, 2, 0], [2, 2, 0], [4, 2, 1], [6, 2, 2], [6, 4, 2]], float)
    house = House("h", list("abcdef"), position, np.ones((6, 6), bool))
    for seed in range(10):
        text = describe_path(house, range(6), np.pi, {"a": "den", "f": "study"}, np.random.default_rng(seed)).lower()
        words = [word for word in text.replace(",", "").replace(".", "").split() if word in _LANDMARKS]
        assert words in (["around", "den", "right", "up", "left", "study", "study"], ["den", "up", "study", "study"])


_LANDMARKS = ("around", "left", "right", "up", "down", "den", "study")


def test_sampled_routes_avoid_those_that_are_scored(real_data):
    house = real_data.house("8194nk5LbLH")
    scored = {ends_of(record.path) for record in sample_episodes(house, {}, 0).held_out}
    episodes = sample_episodes(house, {}, 1, avoid=scored)
    assert scored and not scored & {ends_of(record.path) for part in episodes for record in part}


def test_any_house_has_a_plan_of_each_storey_with_short_labels(real_data):
    house = real_data.house("8194nk5LbLH")
    assert len(draw_floor_plans(house, None)) == 2
    labels = labels_of(house)
    assert len(set(labels)) == len(house) and all(map(str.startswith, house.viewpoints, labels)) and len(labels[0]) == 4


def test_adapting_trains_a_new_run_and_says_that_it_has_seen_the_house(add, small_run, cli, refused):
    before = contents(small_run)
    adapt = ["adapt", small_run, "--scan", "home", "--data", "mine", *SHORT]
    status, out, _ = cli(*adapt, "--out", "adapted", "--json")
    result = json.loads(out)
    assert status == 0 and contents(small_run) == before
    assert (result["adapted_to"], result["houses"], result["mixed_with"]) == (["home"], "added", ["train"])
    old, new = (load_file(f"{run}/checkpoints/best.safetensors") for run in (small_run, "adapted"))
    assert any(not torch.equal(old[name], new[name]) for name in old)

    unadapted = habitat_sdb.evaluate(small_run, split="home_val", data="mine", out="elsewhere")
    assert unadapted.scores == pytest.approx(result["before"]["generated"])
    adapted = habitat_sdb.evaluate("adapted", runner="habitat")
    assert adapted.scores == pytest.approx(result["after"]["generated"])
    assert adapted.notes[0] == "Checkpoint of step 2, the last"
    assert adapted.details["adapted_to"] == ["home"] and "not unseen" in " ".join(adapted.notes)
    for notes in (unadapted.notes, adapted.notes):
        assert "added" in notes[2] and "demo" not in notes[2]
    assert habitat_sdb.evaluate("adapted", split="val_unseen").details["houses"] == "demo"

    assert "Choose another --out" in refused(*adapt, "--out", small_run)
    assert "set by `adapt`" in refused(*adapt, "train.init=other", "--out", "third")
    assert "Did you mean home" in refused(*adapt, "--scan", "hom", "--out", "third")
    assert contents(small_run) == before


def test_a_benchmark_house_is_explored_with_a_speaker_and_without_the_earlier_data(small_run, small_data):
    speaker = habitat_sdb.train("demo_speaker", [*SHORT, "speaker.max_tokens=4", BRIEF[-1]], data=small_data)
    adapted = habitat_sdb.adapt(small_run, "demo24", SHORT, out="adapted", speaker=speaker, mix=False)
    assert set(adapted.after) == {"generated", "val_unseen"} and not adapted.details["mixed_with"]
    train = json.loads((adapted.path / "episodes" / "train.paths.json").read_text())
    assert {record["generated"] for record in train} == {"speaker"}
    assert max(len(record["instructions"][0].split()) for record in train) <= 4


def test_an_added_house_trains_alone_and_as_a_federations_client(add):
    splits = ["benchmark.train_split=home_train", "benchmark.validation_splits=[home_val]", "eval.episodes=4"]
    central = habitat_sdb.train("demo", [*SHORT, *splits], data="mine")
    rounds = ["federated.rounds=1", "federated.local_epochs=0.1", "federated.participation=1"]
    federation = habitat_sdb.train("demo_pfednavi", [*rounds, *splits], data="mine")
    assert central.config.vision.houses == federation.config.vision.houses == "added"
    assert list(federation.progress.personal) == ["home"]


def test_the_docs_example_of_edits_is_read(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "own_house.md").read_text()
    (tmp_path / "edits.yaml").write_text(page.split("```yaml")[1].split("```")[0])
    edits = read_edits(tmp_path / "edits.yaml")
    assert edits.add_viewpoints == {"sink": [2.5, -1, 1]} and edits.instructions[0].facing == "1"
