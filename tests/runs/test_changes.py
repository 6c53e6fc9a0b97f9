"""What a run notices when it is resumed."""

import gzip
import json
import shutil

import pytest
import torch

from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.log import read_log
from habitat_sdb.runs.tensor_files import read_metadata, read_tensors, write_tensors
from tests.small_runs import BRIEF, write_data

PRIVATE = ["demo_fedvln", *BRIEF, "federated.local_epochs=0.1", "privacy.mode=central", "privacy.noise=8"]


def rewrite(checkpoint, change):
    """`change` edits the checkpoint's config, progress and tensors in place."""
    metadata, tensors = read_metadata(checkpoint), read_tensors(checkpoint, "")
    config, progress = json.loads(metadata["config"]), json.loads(metadata["progress"])
    change(config, progress, tensors)
    write_tensors(checkpoint, tensors, metadata | {"config": json.dumps(config), "progress": json.dumps(progress)})


def test_other_annotations_are_refused_and_moved_ones_are_not(small_run, cli, refused, tmp_path):
    train = ["train", "demo", *BRIEF, "--out", small_run, "--data"]
    assert "other episodes of val_unseen, episodes of train" in refused(*train, write_data(tmp_path / "e", 3))
    for file in write_data(tmp_path / "moved", 0).glob("datasets/demo/*"):
        file.with_suffix(".json.gz").write_bytes(gzip.compress(file.read_bytes()))
        file.unlink()
    assert cli(*train, tmp_path / "moved", "train.iterations=3")[0] == 0


def test_other_starting_weights_are_refused(small_run, small_data, cli, refused, tmp_path):
    train = ["train", "demo", *BRIEF, "--data", small_data, "--out"]
    pretrained = shutil.copytree(small_run, tmp_path / "donor")
    assert "was trained with train.init=null" in refused(*train, small_run, f"train.init={pretrained}")
    assert cli(*train, "tuned", f"train.init={pretrained}")[0] == 0
    assert f"was trained with train.init={pretrained}" in refused(*train, "tuned", "train.init=/no/such")
    assert cli(*train, "tuned", f"train.init={small_run}", "train.iterations=3")[0] == 0

    rewrite(
        small_run / "checkpoints" / "best.safetensors", lambda *held: held[2]["policy/controller.hidden.bias"].add_(1)
    )
    assert "or resume with train.init=tuned" in refused(
        *train, "tuned", f"train.init={small_run}", "train.iterations=4"
    )
    assert cli(*train, "tuned", "train.init=tuned", "train.iterations=4")[0] == 0
    shutil.rmtree(small_run)
    assert cli(*train, "tuned", f"train.init={small_run}", "train.iterations=5")[0] == 0
    assert "past train.iterations=2" in refused(*train, "tuned", f"train.init={small_run}")


def test_a_stored_run_with_settings_that_did_nothing_still_resumes_and_evaluates(small_run, small_data, cli):
    def as_before(config, *_):
        del config["inputs"]
        config["privacy"]["noise"] = 8
        config["habitat"] = {"tsak": 1}

    for checkpoint in small_run.glob("checkpoints/*"):
        rewrite(checkpoint, as_before)
    assert cli("eval", small_run)[0] == 0
    assert cli("train", "demo", *BRIEF, "train.iterations=3", "--data", small_data, "--out", small_run)[0] == 0


def test_stored_weights_that_are_not_finite_are_not_scored(small_run, refused):
    file = small_run / "checkpoints" / "best.safetensors"
    rewrite(file, lambda *held: held[2]["policy/controller.hidden.bias"].fill_(torch.nan))
    assert "not finite" in refused("eval", small_run, "--split", "test")


def test_epsilon_never_falls(cli, refused, tmp_path):
    pytest.importorskip("flwr")
    run, one = tmp_path / "run", write_data(tmp_path / "one", 0)
    three = write_data(tmp_path / "three", 0, ("demo00", "demo01", "demo02"))

    def spent(rounds, data):
        assert cli("train", *PRIVATE, f"federated.rounds={rounds}", "--data", data, "--out", run)[0] == 0
        return RunFolder(run).open()[0].progress.epsilon

    spent(3, one)
    after_four = spent(4, one)
    assert "other episodes" in refused("train", *PRIVATE, "federated.rounds=5", "--data", three, "--out", run)
    # The fourth round is taken again, and has then been released twice.
    (run / "checkpoints" / "latest.safetensors").write_bytes(b"damaged")
    assert spent(4, one) > after_four

    def as_before(config, progress, _):
        del config["inputs"], progress["draws"]

    rewrite(run / "checkpoints" / "latest.safetensors", as_before)
    (run / "privacy.json").unlink()
    # With no digests, a change to the files in place cannot be noticed.
    assert spent(5, write_data(one, 0, ("demo00", "demo01", "demo02"))) >= after_four == pytest.approx(2.17, abs=0.01)
    assert read_log(run)[-2]["epsilon"] >= after_four


def test_epsilon_says_that_it_does_not_cover_the_starting_weights(small_run, small_data, cli):
    pytest.importorskip("flwr")
    private = ["demo", "trainer=federated", *PRIVATE[1:], "federated.rounds=1", f"train.init={small_run}"]
    assert "NOT protected" in cli("train", *private, "--data", small_data)[1]


def test_a_run_without_digests_is_compared_with_its_old_data_path(small_run, cli, refused, tmp_path):
    rewrite(small_run / "checkpoints" / "latest.safetensors", lambda config, *rest: config.pop("inputs"))
    train = ["train", "demo", *BRIEF, "--out", small_run, "--data"]
    assert "other episodes of train" in refused(*train, write_data(tmp_path / "e", 3))
    assert cli(*train, write_data(tmp_path / "moved", 0))[0] == 0


def test_repeating_a_config_on_other_data_says_so(small_run, cli, tmp_path):
    repeat = ["train", small_run / "config.yaml", "--out"]
    assert "no repeat" not in cli(*repeat, "same")[2]
    assert "no repeat" in cli(*repeat, "other", "--data", write_data(tmp_path / "e", 3))[2]
