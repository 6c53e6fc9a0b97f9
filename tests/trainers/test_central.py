import json
import subprocess
import sys

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from habitat_sdb.common.randomness import sample_actions
from habitat_sdb.trainers.learner import EpisodeSampler

SHORT = ["train.batch_size=3", "eval.episodes=6", "train.log_every=1", "train.schedule=constant", "policy.dropout=0.1"]


def logged(run, kind="train"):
    return [row for row in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if row["kind"] == kind]


def weights(run):
    return load_file(run / "checkpoints" / "latest.safetensors")


def test_the_agent_learns_to_read_and_look(trained_run, cli):
    def success(*controls):
        return json.loads(cli("eval", trained_run, *controls, "--json")[1])["sr"]

    trained, halfway = success(), (success() + 0.25) / 2
    assert trained >= 0.6 and success("vision.blank=true") < halfway
    assert success("benchmark.shuffle_instructions=true") < halfway


def test_the_log_says_where_the_time_went(tmp_path, cli):
    # Augmented views are never cached, so what other tests have rendered cannot matter.
    cli("train", "demo", *SHORT, "train.iterations=1", "vision.augment=true", "--out", tmp_path)
    seconds = logged(tmp_path)[0]["seconds"]
    assert set(seconds) == {"render", "encode", "policy", "world"} and min(seconds.values()) > 0


def test_the_run_folder_is_complete(trained_run):
    scalars = EventAccumulator(str(trained_run / "tensorboard")).Reload().Scalars("val_unseen/spl")
    assert [event.value for event in scalars] == pytest.approx(
        [row["spl"] for row in logged(trained_run, "val_unseen")]
    )
    assert (trained_run / "config.yaml").exists() and (trained_run / "predictions" / "val_seen.json").exists()


def test_both_training_runners_give_the_same_losses(tmp_path, cli):
    for runner in ("batched", "habitat"):
        cli("train", "demo", *SHORT, "train.iterations=4", f"train.runner={runner}", "--out", tmp_path / runner)
    batched, habitat = ([row["loss"] for row in logged(tmp_path / runner)] for runner in ("batched", "habitat"))
    assert len(batched) == 4 and habitat == pytest.approx(batched, rel=1e-5)


def test_resuming_equals_never_stopping(tmp_path, cli):
    cli("train", "demo", *SHORT, "train.iterations=4", "--out", tmp_path / "whole")
    cli("train", "demo", *SHORT, "train.iterations=2", "--out", tmp_path / "parts")
    with (tmp_path / "parts" / "metrics.jsonl").open("a") as log:
        log.write('{"step": 3, "kind": "train", "loss": 0}\n{"step": 4, "ki')
    cli("train", "demo", *SHORT, "train.iterations=4", "--out", tmp_path / "parts")
    torch.testing.assert_close(weights(tmp_path / "parts"), weights(tmp_path / "whole"), atol=0, rtol=0)
    assert [row["loss"] for row in logged(tmp_path / "parts")] == [row["loss"] for row in logged(tmp_path / "whole")]


def test_a_run_is_never_silently_overwritten(tmp_path, cli, refused):
    command = ["train", "demo", *SHORT, "--out", tmp_path / "run"]
    cli(*command, "train.iterations=1")
    before = weights(tmp_path / "run")
    assert "was trained with train.lr=0.002" in refused(*command, "train.iterations=2", "train.lr=0.1")
    with FileLock(tmp_path / "run" / ".lock"):
        assert "Another process" in refused(*command, "train.iterations=2")
    torch.testing.assert_close(weights(tmp_path / "run"), before)
    (tmp_path / "config.yaml").write_text("mine: true")
    assert "holds config.yaml" in refused("train", "demo", "--out", tmp_path)


@pytest.mark.parametrize(("rate", "iterations"), [(1e30, 5), (1e30, 1), (1e39, 1)])
def test_a_diverged_run_stops_before_it_saves_and_may_be_begun_again(rate, iterations, tmp_path, cli):
    train = ["train", "demo", *SHORT, "train.warmup=0", f"train.iterations={iterations}", "--out", tmp_path]
    status, out, err = cli(*train, f"train.lr={rate}")
    assert status == 1 and not out and "not finite" in err.splitlines()[-1]
    assert not (tmp_path / "checkpoints").exists() and not (tmp_path / "predictions").exists()
    assert cli(*train)[0] == 0


def test_a_missing_scene_is_named_before_training(real_root, tmp_path, refused):
    assert ".glb is not in" in refused("train", "duet_sdb_r2r", "--data", real_root, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_each_pass_draws_every_episode_once():
    drawn = [episode for step in range(5) for episode in EpisodeSampler(range(10), 0).at(4, step)]
    assert sorted(drawn[:10]) == sorted(drawn[10:]) == list(range(10)) and drawn[:10] != drawn[10:]


def test_actions_are_sampled_by_their_probabilities():
    probabilities = torch.tensor([0.2, 0.0, 0.7, 0.1])
    actions = sample_actions(probabilities.log().expand(20_000, -1), torch.arange(20_000), 1)
    torch.testing.assert_close(actions.bincount() / 20_000, probabilities, atol=0.01, rtol=0)


def test_habitat_baselines_command_line_trains_and_evaluates(tmp_path):
    command = [sys.executable, "-m", "habitat_sdb.run", "--config-name=demo", "habitat_baselines.test_episode_count=4"]
    subprocess.run([*command, "habitat_baselines.num_updates=2", "habitat.seed=5"], cwd=tmp_path, check=True)
    assert "seed: 5" in (tmp_path / "runs" / "demo" / "config.yaml").read_text()
    printed = subprocess.check_output([*command, "habitat_baselines.evaluate=True"], cwd=tmp_path, text=True)
    assert f"Average episode ne: {logged(tmp_path / 'runs' / 'demo', 'val_unseen')[0]['ne']:.4f}" in printed
