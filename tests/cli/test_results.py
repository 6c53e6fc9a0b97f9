"""Every result has a file of its own, which says what made it."""

import json
import os
import shutil
from pathlib import Path

import pytest

from habitat_sdb.configs.data import DataConfig
from habitat_sdb.data.folder import open_data
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.trainers.results import EvaluationJob
from tests.small_runs import BRIEF, contents, write_data

FILM = ["--size", "320x180", "--fps", 1]


@pytest.fixture
def evaluate(cli):
    def run(*arguments):
        status, out, err = cli("eval", *arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    return run


def test_no_other_evaluation_takes_the_submissions_file(small_run, small_data, evaluate, cli, tmp_path):
    cli("train", "demo", *BRIEF, "seed=1", "--data", small_data, "--out", "other")
    variants = [
        [],
        ["--checkpoint", "previous" if evaluate(small_run)["checkpoint"]["step"] == 2 else "latest"],
        ["--checkpoint", "other/checkpoints/best.safetensors"],
        ["policy.max_steps=1"],
        ["policy.max_steps=2"],
        ["sdb.execution=soft"],
        ["protocol=paper"],
        ["train.precision=bf16"],
        ["--data", write_data(tmp_path / "e", 3)],
    ]
    for split in ("test", "val_unseen"):
        files = [evaluate(small_run, "--split", split, *variant)["predictions"] for variant in variants]
        assert len(set(files)) == len(files) and files[0] == str(small_run / "predictions" / f"{split}.json")
    before = set(contents(small_run))
    assert [evaluate(small_run, *variant)["predictions"] for variant in variants[::-1]] == files[::-1]
    assert set(contents(small_run)) == before

    made = json.loads((small_run / "provenance" / Path(files[3]).name).read_text())
    assert made["request"]["changes"] == {"policy.max_steps": 1}
    assert made["notes"]["annotations"] == str(small_data / "datasets" / "demo" / "DEMO_val_unseen.json")


def test_split_files_of_one_name_keep_their_predictions_apart(small_run, evaluate, tmp_path):
    splits = [write_data(tmp_path / name, n) / "datasets/demo/DEMO_val_unseen.json" for n, name in enumerate("ab")]
    assert len({evaluate(small_run, "--split", split)["predictions"] for split in splits}) == 2


def test_a_report_shows_the_runs_own_agent_as_it_now_is(small_run, small_data, evaluate, cli, refused, tmp_path):
    def reported(*arguments):
        assert cli("report", *arguments, "--split", "test")[0] == 0
        return Path("report.html").read_text()

    changed = evaluate(small_run, "--split", "test", "policy.max_steps=1")["predictions"]
    assert "(policy.max_steps=1)" in reported(changed) and "max_steps" not in reported(small_run)
    file = small_run / "predictions" / "test.json"
    submitted, written = file.read_bytes(), file.stat().st_mtime_ns
    assert submitted != Path(changed).read_bytes()

    # Without the best checkpoint, the default one becomes the latest.
    cli("train", "demo", *BRIEF, "train.iterations=3", "--data", small_data, "--out", small_run)
    (small_run / "checkpoints" / "best.safetensors").unlink()
    reported(small_run)
    assert json.loads((small_run / "provenance" / "test.json").read_text())["source"]["step"] == 3
    (earlier,) = small_run.glob("predictions/test.earlier-*.json")
    assert earlier.read_bytes() == submitted and earlier.stat().st_mtime_ns == written

    other = write_data(tmp_path / "e", 0)
    annotations = other / "datasets" / "demo" / "DEMO_test.json"
    annotations.write_text(annotations.read_text().replace("the", "a"))
    assert "made from other episodes" in refused("report", file, "--data", other)


def test_predictions_that_we_did_not_record_are_kept_and_not_trusted(small_run, cli):
    file = small_run / "predictions" / "val_unseen.json"
    ours = file.read_text()
    file.write_text(edited := json.dumps(json.loads(ours)[:1]))
    assert cli("report", small_run)[0] == 0 and file.read_text() == ours
    assert [path.read_text() for path in small_run.glob("predictions/*earlier*")] == [edited]


def test_a_result_from_a_gpu_is_kept_when_a_cpu_makes_it_again(small_run, evaluate):
    evaluate(small_run)
    record = small_run / "provenance" / "val_unseen.json"
    assert not list(record.parent.glob("*earlier*")) and '"device": "cpu"' in record.read_text()
    record.write_text(record.read_text().replace('"device": "cpu"', '"device": "cuda"'))
    evaluate(small_run)
    assert len(list(small_run.glob("predictions/val_unseen.earlier-*.json"))) == 1


def test_no_video_replaces_another(small_run, cli, tmp_path):
    record = json.loads((write_data(tmp_path, 0) / "datasets/demo/DEMO_val_unseen.json").read_text())[0]
    named = [record | {"instr_id": name, "instruction": "Stop."} for name in ("a.b", "a b")]
    Path("odd.json").write_text(json.dumps(named))
    for settings, episodes in (([], ["a.b", "a b"]), (["vision.blank=true"], ["a.b"]), ([], ["a.b"])):
        assert cli("video", small_run, *settings, *FILM, "--split", "odd.json", "--episode", *episodes)[0] == 0
    names = sorted(path.name for path in small_run.glob("videos/*.mp4"))
    assert len(names) == 3 and {"a_b.mp4", "a_b.blank.mp4"} < set(names)


def test_a_submission_covers_its_split_whatever_training_sampled(small_data, cli, tmp_path):
    cli("train", "demo", *BRIEF, "eval.episodes=2", "--data", small_data, "--out", tmp_path)
    assert "A sample of 2 of the 3 episodes" in cli("eval", tmp_path)[1]
    submission = tmp_path / "predictions" / "test.json"
    assert f"Submit {submission}" in cli("eval", tmp_path, "--split", "test")[1]
    assert len(json.loads(submission.read_text())) == 3
    for partial in ("eval.episodes=2", "vision.blank=true"):
        assert "not for a leaderboard" in cli("eval", tmp_path, "--split", "test", partial)[1]


def test_a_read_only_run_is_evaluated_into_another_folder(small_run, evaluate, monkeypatch):
    before, access = contents(small_run), os.access
    # No mode keeps root out.
    monkeypatch.setattr(
        os, "access", lambda path, mode: not Path(path).is_relative_to(small_run) and access(path, mode)
    )
    assert Path(evaluate(small_run)["predictions"]).parts[0] == "runs"
    assert evaluate(small_run, "--out", "mine")["predictions"] == "mine/predictions/val_unseen.json"
    assert contents(small_run) == before


def test_a_runs_own_data_comes_before_the_environments(evaluate, cli, tmp_path, monkeypatch):
    own = tmp_path / "own"
    for name in ("own", "other"):
        shutil.copytree(write_data(tmp_path / name, 0) / "datasets" / "demo", tmp_path / name / "datasets" / "r2r")
        for file in (tmp_path / name / "datasets" / "r2r").iterdir():
            file.rename(file.with_name(file.name.replace("DEMO", "R2R")))
    demo = open_data(DataConfig(), "demo").roots[0]
    places = [f"data.connectivity={demo / 'connectivity'}", f"data.scenes={demo / 'scene_datasets' / 'demo'}"]
    cli(
        "train",
        "demo",
        "benchmark=r2r",
        "vision.houses=stand_ins",
        *BRIEF,
        *places,
        "--data",
        own,
        "--out",
        tmp_path / "r",
    )
    monkeypatch.setenv("HABITAT_SDB_DATA", str(tmp_path / "other"))
    assert evaluate(tmp_path / "r")["annotations"] == str(own / "datasets" / "r2r" / "R2R_val_unseen.json")


@pytest.mark.parametrize(
    "settings", [[], ["trainer=federated"], ["trainer=federated", "federated.method=fedvln_finetune"]]
)
def test_a_trainers_predictions_are_known_for_those_of_its_checkpoint(settings, small_data, cli, tmp_path):
    rounds = ["federated.rounds=1", "federated.local_epochs=0.1"]
    cli("train", "demo", *BRIEF, *rounds, *settings, "--data", small_data, "--out", tmp_path)
    assert EvaluationJob(RunFolder(tmp_path), "val_unseen").done


def test_score_refuses_a_runs_predictions_against_other_goals(small_run, small_data, cli, refused, tmp_path):
    file = shutil.copytree(small_data, tmp_path / "e") / "datasets" / "demo" / "DEMO_val_unseen.json"
    file.write_text(json.dumps([record | {"path": record["path"][:-1]} for record in json.loads(file.read_text())]))
    score = ["score", small_run / "predictions" / "val_unseen.json", "--dataset=demo", "--split=val_unseen", "--data"]
    assert cli(*score, small_data)[0] == 0 and "other episodes" in refused(*score, tmp_path / "e")


def test_neither_a_control_nor_another_run_takes_a_runs_bare_names(small_run, evaluate, cli, tmp_path):
    blank = evaluate(small_run, "vision.blank=true")["predictions"]
    assert ".blank.mp4" in cli("video", blank, *FILM)[1]
    other = shutil.copytree(small_run, tmp_path / "other", ignore=shutil.ignore_patterns("predictions", "provenance"))
    assert Path(evaluate(small_run, "--out", other)["predictions"]).name != "val_unseen.json"


def test_a_stopped_video_leaves_no_file(small_run, cli, monkeypatch):
    monkeypatch.setattr("habitat_sdb.reports.recording.preemption.requested", iter([False] * 3 + [True]).__next__)
    assert cli("video", small_run, *FILM)[0] == 75 and not list(small_run.glob("videos/*"))
