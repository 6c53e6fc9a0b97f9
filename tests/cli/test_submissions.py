"""Each form is read here as its official scorer reads it: by the same keys, and with no leniency."""

import json
import math

import pytest

from tests.data.hallways import VIEWPOINTS, continuous, path_record, write, write_hallways

WALK = VIEWPOINTS[:4]
NESTED = [["v0"], ["v1", "v2"], [], ["v3"]]
STEPS = [[viewpoint, 0, 0] for viewpoint in WALK]
POINTING = {"obj_heading": [0.25], "obj_elevation": [0.5]}
SOON = {"instructions": [{"full": "A lamp."}], "bboxes": []}
SPLITS = {
    "r2r": ("R2R_test.json", path_record(1, length=1)),
    "reverie": ("REVERIE_test.json", path_record(None, length=1, id="1")),
    "soon": ("test_v2_enc.jsonl", path_record("7-0", length=1, **SOON)),
    "rxr": (
        "rxr_test_standard_public_guide.jsonl",
        path_record(length=1, instruction_id=31, instruction="", language=""),
    ),
}


def as_r2r(text):
    (entry,) = json.loads(text)
    return entry["instr_id"].split("_"), [step[0] for step in entry["trajectory"]]


def as_reverie(text):
    return *as_r2r(text), str(json.loads(text)[0]["predObjId"])


def as_soon(text):
    (entry,) = json.loads(text)
    (walk,) = entry["trajectory"]
    return entry["instr_id"], [step[0] for step in walk["path"]], walk["obj_heading"], walk["obj_elevation"]


def as_rxr(text):
    (entry,) = map(json.loads, text.splitlines())
    return entry["instruction_id"], entry["path"]


READINGS = {
    "r2r": (as_r2r, (["1", "0"], WALK)),
    "reverie": (as_reverie, (["1", "0"], WALK, "12")),
    "soon": (as_soon, (7, WALK, [0.25], [0.5])),
    "rxr": (as_rxr, (31, WALK)),
}


@pytest.fixture
def score(tmp_path, cli):
    write_hallways(tmp_path)
    for dataset, (name, record) in SPLITS.items():
        write(tmp_path / "datasets" / dataset / name, [record])
    return lambda file, dataset, *more: cli(
        "score", file, "--dataset", dataset, "--split", "test", "--data", tmp_path, *more
    )


@pytest.mark.parametrize(
    ("dataset", "name", "entry", "problem"),
    [
        ("r2r", "p.json", {"instr_id": "1_0", "trajectory": NESTED}, "nested"),
        ("r2r", "p.json", {"instr_id": "1_0", "trajectory": WALK}, "not lists of viewpoint"),
        ("r2r", "p.jsonl", {"instr_id": "1_0", "trajectory": STEPS}, "JSON Lines"),
        ("reverie", "p.json", {"instr_id": "1_0", "trajectory": STEPS, "pred_objid": "12"}, "pred_objid"),
        ("reverie", "p.json", {"instr_id": "1_0", "trajectory": STEPS, "predObjId": 12.0}, "decimal point"),
        ("soon", "p.json", {"instr_id": "7-0_0", "trajectory": {"path": NESTED} | POINTING}, "not a list of walks"),
        ("soon", "p.json", {"instr_id": "7", "trajectory": [{"path": STEPS} | POINTING]}, "description's number"),
        ("rxr", "p.json", {"instr_id": "1_31", "trajectory": STEPS}, "instruction_id"),
        ("rxr", "p.jsonl", {"instruction_id": 31, "path": STEPS}, "plain list"),
    ],
)
def test_a_form_that_the_leaderboard_would_misread_is_named_and_converted(
    score, tmp_path, dataset, name, entry, problem
):
    file = write(tmp_path / name, [entry])
    out = score(file, dataset)[1]
    assert problem in out and "--submission" in out and "valid" not in out
    converted = tmp_path / "submission.json"
    assert score(file, dataset, "--submission", converted)[0] == 0
    read, expected = READINGS[dataset]
    assert read(converted.read_text()) == expected
    assert "valid" in score(converted, dataset)[1]
    assert "would overwrite" in score(file, dataset, "--submission", file)[2]


def test_one_viewpoint_a_step_is_enough_but_a_byte_order_mark_or_half_a_split_is_not(score, tmp_path):
    file = write(tmp_path / "p.json", [{"instr_id": "1_0", "trajectory": [[viewpoint] for viewpoint in WALK]}])
    annotations = str(tmp_path / "datasets/r2r/R2R_test.json")
    assert json.loads(score(file, "r2r", "--json")[1]) == {"split": "test", "episodes": 1, "annotations": annotations}
    assert f"1 of 1 episodes of {annotations}" in score(file, "r2r")[1]
    file.write_text(file.read_text(), "utf-8-sig")
    write(tmp_path / "datasets/r2r/R2R_test.json", [path_record(number, length=1) for number in (1, 2)])
    problems = json.loads(score(file, "r2r", "--json", "--partial")[1])["leaderboard_problems"]
    assert "byte-order mark" in problems[0] and "only part" in problems[1]


def test_soons_walks_are_matched_to_episodes_by_their_starts(score, tmp_path):
    corners = {"left_top": (1, 1), "right_top": (2, 1), "right_bottom": (2, -1), "left_bottom": (1, -1)}
    outline = {name: {"heading": heading, "elevation": elevation} for name, (heading, elevation) in corners.items()}
    fields = SOON | {"bboxes": [{"image_id": "v3", "target": outline}]}
    records = [path_record("7-0", length=4, **fields), path_record("7-1", path=["v4", "v3"], **fields)]
    write(tmp_path / "datasets/soon/test_v2_enc.jsonl", records)
    away = {"path": [["v4", 0, 0], ["v3", 0, 0]], "obj_heading": 3 / math.tau, "obj_elevation": 0.5}
    file = write(tmp_path / "p.json", [{"instr_id": 7, "trajectory": [away, {"path": STEPS} | POINTING]}])
    score(file, "soon", "--per-episode", tmp_path / "rows.json")
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert [(row["instr_id"], row["tl"], row["rgs"]) for row in rows] == [("7-0_0", 6, 1), ("7-1_0", 2, 0)]


def test_soons_older_test_split_is_not_for_the_leaderboard(score, tmp_path):
    write_hallways(tmp_path, "other")
    records = [path_record("4-0", length=1, **SOON), path_record("4-1", "other", length=1, **SOON)]
    write(tmp_path / "datasets/soon/test_v2_enc.jsonl", records)
    entries = [{"instr_id": f"4-{number}_0", "trajectory": {"path": STEPS} | POINTING} for number in (0, 1)]
    assert "use DUET's test_v2" in score(write(tmp_path / "p.json", entries), "soon")[1]


@pytest.mark.parametrize(
    ("dataset", "key"), [("reverie", "pred_obj_id"), ("reverie", "target"), ("soon", "obj_heading")]
)
def test_objects_under_an_unread_key_are_not_converted_to_none(score, tmp_path, dataset, key):
    entry = {"instr_id": "1_0" if dataset == "reverie" else "7-0_0", "trajectory": STEPS}
    converted = tmp_path / "submission.json"
    assert f"`{key}`" in score(write(tmp_path / "p.json", [entry | {key: 12}]), dataset, "--submission", converted)[2]
    assert not converted.exists()
    assert "No prediction names an object" in score(write(tmp_path / "p.json", [entry]), dataset)[1]


def test_part_of_a_split_with_goals_is_no_submission_and_an_earlier_one_is_kept(score, tmp_path):
    write(tmp_path / "datasets/r2r/R2R_test.json", [path_record(1), path_record(2)])
    options = ["r2r", "--partial", "--submission", tmp_path / "k.json"]
    assert (
        "not for a leaderboard"
        in score(write(tmp_path / "p.json", [{"instr_id": "1_0", "trajectory": STEPS}]), *options)[1]
    )
    other = write(tmp_path / "p.json", [{"instr_id": "2_0", "trajectory": STEPS}])
    assert "has other content. Delete it" in score(other, *options)[2] and "1_0" in options[-1].read_text()


def test_continuous_episodes_are_not_for_r2rs_leaderboard(score, tmp_path):
    write(tmp_path / "datasets/r2r/R2R_test.json", continuous([(0, 0)]))
    out = score(write(tmp_path / "p.json", [{"instr_id": "1_0", "trajectory": STEPS}]), "r2r")[1]
    assert "not for a leaderboard: its episodes are VLN-CE's" in out and "eval.ai" not in out
