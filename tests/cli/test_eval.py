import json
import shutil

import pytest
from safetensors import safe_open
from safetensors.torch import load_file

from habitat_sdb.envs.metrics import SCORE_KEYS
from habitat_sdb.policies.duet.policy import Duet
from habitat_sdb.runs.tensor_files import write_tensors
from tests.small_runs import BRIEF

PLUGIN = """
import habitat

@habitat.registry.register_measure
class ActionCount(habitat.Measure):
    def _get_uuid(self, *args, **kwargs):
        return "actions"

    def reset_metric(self, *args, **kwargs):
        self._metric = 0

    def update_metric(self, *args, **kwargs):
        self._metric += 1
"""


def rewrite_metadata(source, target, **changes):
    with safe_open(source, "pt") as file:
        write_tensors(target, load_file(source), {k: v for k, v in file.metadata().items() if k != "seal"} | changes)


@pytest.mark.parametrize("control", ["vision.blank=false", "vision.blank=true"])
def test_both_runners_give_the_same_trajectories_and_scores(trained_run, cli, control):
    """Blind, the agent wanders and backtracks, which exercises routes of several hops."""
    results, trajectories = [], []
    for runner in ("batched", "habitat"):
        results.append(
            json.loads(cli("eval", trained_run, "--runner", runner, "eval.episodes=60", control, "--json")[1])
        )
        with open(results[-1]["predictions"]) as file:
            trajectories.append(json.load(file))
    assert trajectories[0] == trajectories[1] and len(trajectories[0]) == 60
    assert [results[1][key] for key in SCORE_KEYS] == pytest.approx([results[0][key] for key in SCORE_KEYS])


def test_eval_says_what_chose_the_checkpoint_and_score_agrees(trained_run, cli):
    assert "the best by val_unseen SPL" in cli("eval", trained_run, "--split", "val_seen")[1]
    evaluated = json.loads(cli("eval", trained_run, "--split", "val_seen", "--json")[1])
    scored = json.loads(cli("score", evaluated["predictions"], "--dataset", "demo", "--split", "val_seen", "--json")[1])
    assert [scored[key] for key in SCORE_KEYS] == [evaluated[key] for key in SCORE_KEYS]
    assert evaluated["houses"] == "demo"


def test_a_test_split_gets_a_submission_file_and_no_scores(trained_run, cli):
    status, out, _ = cli("eval", trained_run, "--split", "test")
    assert status == 0 and "SR" not in out and "Submit" in out
    assert not set(SCORE_KEYS) & set(json.loads(cli("eval", trained_run, "--split", "test", "--json")[1]))
    submission = trained_run / "predictions" / "test.json"
    assert [type(item) for item in json.loads(submission.read_text())[0]["trajectory"][1]] == [str, float, float]
    assert "are valid" in cli("score", submission, "--dataset", "demo", "--split", "test")[1]


def test_a_users_measure_is_reported(trained_run, cli, tmp_path, monkeypatch):
    (tmp_path / "my_measures.py").write_text(PLUGIN)
    monkeypatch.chdir(tmp_path)
    settings = ["plugins=[my_measures]", "habitat.task.measurements.actions.type=ActionCount", "eval.episodes=5"]
    result = json.loads(cli("eval", trained_run, *settings, "--runner", "habitat", "--json")[1])
    with open(result["predictions"]) as file:
        assert result["actions"] == sum(len(entry["trajectory"]) for entry in json.load(file)) / 5


def test_mistakes_are_named(trained_run, refused, tmp_path):
    assert "no checkpoint at" in refused("eval", tmp_path)
    assert "DEMO_nope.json is not in" in refused("eval", trained_run, "--split", "nope")
    assert "vision.width cannot change" in refused("eval", trained_run, "vision.width=64")
    best, copy = trained_run / "checkpoints" / "best.safetensors", tmp_path / "copy.safetensors"
    copy.write_bytes(best.read_bytes()[:-100])
    assert "missing or damaged" in refused("eval", trained_run, "--checkpoint", copy)
    rewrite_metadata(best, copy, habitat_sdb_format="99")
    assert "Upgrade habitat-sdb" in refused("eval", trained_run, "--checkpoint", copy)
    rewrite_metadata(best, copy, config='{"vision": {"encoder": "${oc.env:HOME}"}}')
    assert "interpolation" in refused("eval", trained_run, "--checkpoint", copy)


def test_an_unregistered_measure_is_named(trained_run, cli):
    status, _, err = cli("eval", trained_run, "--runner", "habitat", "habitat.task.measurements.mine.type=Absent")
    assert status == 1 and "mine's type Absent is not registered" in err


def test_a_stored_run_imports_no_plug_in(trained_run, cli, tmp_path, monkeypatch):
    (tmp_path / "trap.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    run = shutil.copytree(trained_run, tmp_path / "run")
    best = trained_run / "checkpoints" / "best.safetensors"
    with safe_open(best, "pt") as file:
        config = json.loads(file.metadata()["config"]) | {"plugins": ["trap"]}
    rewrite_metadata(best, run / "checkpoints" / "best.safetensors", config=json.dumps(config))
    assert cli("eval", run, "eval.episodes=2")[0] == 0


def test_a_policy_that_reads_a_sensor_gets_its_runner(small_data, cli, refused, tmp_path, monkeypatch):
    encode = Duet.encode_evidence
    monkeypatch.setattr(
        Duet, "encode_evidence", lambda self, seen, *rest: (seen.sensors["depth"], encode(self, seen, *rest))[1]
    )
    sensor = ["habitat.task.lab_sensors.depth.type=PanoramaDepthSensor", "train.runner=habitat"]
    assert cli("train", "demo", *BRIEF, *sensor, "--data", small_data, "--out", tmp_path)[0] == 0
    assert json.loads(cli("eval", tmp_path, "--json")[1])["runner"] == "habitat"
    assert "Use --runner habitat" in refused("eval", tmp_path, "--runner", "batched")
    assert "was trained with habitat.task" in refused("train", "demo", *BRIEF, "--data", small_data, "--out", tmp_path)
    assert cli("video", tmp_path, "--size", "320x180", "--fps", 1)[0] == 0
