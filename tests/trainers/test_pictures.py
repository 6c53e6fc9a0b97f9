"""Training and evaluation with each kind of picture."""

import json

import pytest
import torch

import habitat_sdb
from habitat_sdb.common.errors import UserError
from habitat_sdb.runs.folder import RunFolder
from tests.helpers import save_tiny_encoder

SHORT = ["train.iterations=2", "train.batch_size=2", "eval.episodes=4", "policy.max_steps=4"]


def weights(run):
    return RunFolder(run).open("latest")[0].tensors("policy/")


def train(cli, run, *settings):
    status, _, err = cli("train", "demo", *SHORT, *settings, "--out", run)
    assert status == 0, err
    return weights(run)


@pytest.mark.parametrize("suffix", ["tsv", "hdf5"])
def test_training_from_a_feature_file_equals_training_live(suffix, cli, refused, tmp_path):
    file = tmp_path / f"demo.{suffix}"
    assert cli("features", "demo", "--out", file)[0] == 0
    stored = train(cli, tmp_path / "stored", f"vision.source={file}")
    torch.testing.assert_close(stored, train(cli, tmp_path / "live"), atol=0, rtol=0)

    assert "vision.source cannot change" in refused("eval", tmp_path / "stored", "vision.source=mesh")
    assert "other_pictures" in cli("eval", tmp_path / "stored", "vision.source=mesh", "eval.other_pictures=true")[1]
    (tmp_path / "moved").mkdir()
    moved = file.rename(tmp_path / "moved" / file.name)
    assert cli("eval", tmp_path / "stored", f"vision.source={moved}", "--runner", "habitat")[0] == 0
    assert cli("features", "demo", "vision.width=16", "--out", file)[0] == 0
    assert "not those that this run was trained with" in refused("eval", tmp_path / "stored")


def test_other_cameras_and_weights_are_refused_unless_asked_for(cli, refused, tmp_path):
    run, encoder = tmp_path / "run", save_tiny_encoder(tmp_path / "encoder")
    train(cli, run, f"vision.encoder={encoder}")
    for change in ("vision.vfov_deg=70", "vision.width=24", "vision.encoder=colours", "vision.renderer=habitat_sim"):
        assert "eval.other_pictures=true" in refused("eval", run, change)
    assert cli("eval", run, "vision.vfov_deg=70", "eval.other_pictures=true")[0] == 0

    import habitat

    with habitat.Env(habitat_sdb.habitat_config("demo", [f"vision.encoder={encoder}", "vision.vfov_deg=70"])) as env:
        with pytest.raises(UserError, match=r"vision\.vfov_deg"):
            habitat_sdb.CheckpointAgent.load(run).act(env.reset())
        assert habitat_sdb.CheckpointAgent.load(run, overrides=["eval.other_pictures=true"]).act(env.reset()) >= 0

    save_tiny_encoder(encoder, seed=1)
    assert "not those that this run was trained with" in refused("eval", run, "vision.scene_memory_gb=1")
    assert "vision.checksum" in refused("train", "demo", *SHORT, f"vision.encoder={encoder}", "--out", run)


def test_augmentation_changes_training_alike_in_both_runners_and_never_evaluation(cli, tmp_path):
    plain, batched = train(cli, tmp_path / "plain"), train(cli, tmp_path / "batched", "vision.augment=true")
    assert not torch.equal(plain["host.panorama.picture.0.weight"], batched["host.panorama.picture.0.weight"])
    train(cli, tmp_path / "habitat", "vision.augment=true", "train.runner=habitat")
    first, second = (
        json.loads((tmp_path / run / "metrics.jsonl").read_text().splitlines()[0]) for run in ("batched", "habitat")
    )
    assert first["loss"] == pytest.approx(second["loss"], rel=1e-5)

    import habitat

    def first_sight(*settings, split):
        sensors = ["habitat.task.lab_sensors.depth.type=PanoramaDepthSensor"]
        with habitat.Env(habitat_sdb.habitat_config("demo", [*settings, *sensors], split)) as env:
            seen = env.reset()
            assert env.observation_space["depth"].contains(seen["depth"]) and 1 < seen["depth"].mean() < 6
            return seen["features"]

    for split, same in (("train", False), ("val_seen", True)):
        assert (first_sight("vision.augment=true", split=split) == first_sight(split=split)).all() == same


@pytest.mark.parametrize(("blocks", "first_trained"), [(1, "blocks:1:"), (-1, "patch_embed:")])
def test_the_encoder_trains_and_both_runners_use_the_trained_one(blocks, first_trained, cli, tmp_path):
    settings = [
        f"vision.encoder={save_tiny_encoder(tmp_path / 'encoder')}",
        f"vision.tune={blocks}",
        "vision.tune_lr=0.1",
    ]
    after, before = (
        train(cli, tmp_path / "run", *settings),
        train(cli, tmp_path / "frozen", *settings, "vision.tune_lr=0"),
    )
    tuned = [name for name in after if ".tuned." in name]
    assert all(not torch.equal(after[name], before[name]) for name in tuned) and any(first_trained in n for n in tuned)
    assert any("blocks:0:" in name for name in tuned) == (blocks == -1)
    trajectories = []
    for runner in ("batched", "habitat"):
        report = json.loads(cli("eval", tmp_path / "run", "--runner", runner, "--json")[1])
        trajectories.append((tmp_path / report["predictions"]).read_text())
    assert trajectories[0] == trajectories[1]
