"""The GPU's branches of the code, on a make-believe GPU."""

import json

import pytest
import torch

from habitat_sdb.bench import launches, simulated_gpu
from habitat_sdb.bench.suite import WORKLOADS
from habitat_sdb.configs.loading import load_config
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.runs.log import read_log
from habitat_sdb.trainers.learner import Learner
from tests.helpers import save_tiny_encoder
from tests.pretend_gpu import GPU, pretend_gpu

SHORT = ["train.iterations=1", "train.batch_size=2", "eval.episodes=2", "policy.max_steps=3"]
SHORT += ["benchmark.validation_splits=[val_unseen]", "vision.compile=false"]
ROUNDS = ["federated.clients=[demo00]", "federated.rounds=2", "federated.local_epochs=0.001", "federated.w_max_steps=1"]


def test_the_make_believe_gpu_refuses_what_a_real_one_does(monkeypatch):
    with pretend_gpu(monkeypatch):
        values = torch.ones(2, 2, device=GPU)
        with pytest.raises(RuntimeError, match="same device"):
            values + torch.ones(2)
        with pytest.raises(TypeError, match="numpy"):
            (2 * values).numpy()
        with torch.autocast("cuda", torch.bfloat16), pytest.raises(RuntimeError, match="dtype"):
            values.index_copy(0, torch.arange(2, device=GPU), values @ values)


@pytest.mark.parametrize(
    "settings",
    [
        ["demo_reverie"],
        ["demo", "policy=goat", "train.runner=habitat", "vision.augment=true"],
        ["demo", "policy=navgpt2", "eval.thoughts=true", "vision.encoder={encoder}"],
        ["demo", "vision.encoder={encoder}", "vision.tune=1", "sdb.hypotheses=0"],
        ["demo", "vision.augment=true", "train.expert=ndtw"],
        ["demo_pfednavi", *ROUNDS],
    ],
    ids=" ".join,
)
def test_a_run_from_a_gpu_scores_the_same_on_a_cpu(settings, cli, monkeypatch, tmp_path):
    run, encoder = tmp_path / "run", save_tiny_encoder(tmp_path / "encoder")
    with monkeypatch.context() as patches, pretend_gpu(patches) as waits:
        status, _, err = cli("train", *(word.format(encoder=encoder) for word in settings), *SHORT, "--out", run)
    assert status == 0 and waits, err
    assert json.loads(cli("eval", run, "--json")[1])["tl"] == pytest.approx(read_log(run)[-1]["tl"])


@pytest.mark.parametrize("row", launches.ROWS)
def test_an_iteration_launches_little_and_waits_only_to_see_who_has_ended(row, real_root, monkeypatch):
    shallow = ["policy.text_layers=1", "policy.panorama_layers=1", "policy.cross_layers=1"] if "duet" in row else []
    monkeypatch.setitem(launches.ROWS, row, [*launches.ROWS[row], *shallow])
    launched, waited = launches.count_row(load_config("duet_r2r", [f"data.roots=[{real_root}]"]), row, WORKLOADS[row])
    assert 50 < launched <= (800 if "dagger" in row else 500) and 1 <= waited <= 6
    assert {line.partition(":")[0] for line in simulated_gpu.waits} == {"common/tensors.py"}


def test_a_run_waits_no_more_often_with_a_larger_batch_and_never_for_features(cli, monkeypatch, tmp_path):
    """The demo's features are rendered on first sight, which takes some waits once for each house."""
    counts, step = [], Learner.step

    def counted(*arguments):
        step(*arguments)
        waits.clear()
        step(*arguments)
        counts.append([line.partition(":")[0] for line in waits.elements()])

    monkeypatch.setattr(Learner, "step", counted)
    # PyTorch groups gradients by their true device, which the simulation cannot hide.
    monkeypatch.setattr(Learner, "update_weights", lambda *arguments: torch.zeros(()))
    monkeypatch.setattr(BatchedEnv, "prefetch", lambda *arguments: None)  # the next batch's houses
    for size in (2, 16):
        with monkeypatch.context() as patches, pretend_gpu(patches) as waits:
            settings = [*SHORT, "benchmark.validation_splits=[]", f"train.batch_size={size}"]
            assert cli("train", "demo", *settings, "--out", tmp_path / str(size))[0] == 0
    assert counts == [["common/tensors.py"]] * 2


@pytest.mark.parametrize("pictures_pass", [True, False])
def test_the_doctor_checks_a_gpus_pictures_and_training_step(pictures_pass, cli, monkeypatch):
    monkeypatch.setattr("habitat_sdb.vision.device_check.findings", lambda device: [(pictures_pass, "Rasteriser")])
    monkeypatch.setattr("habitat_sdb.trainers.device_check._TIMED_STEPS", 1)
    with monkeypatch.context() as patches, pretend_gpu(patches):
        status, out, _ = cli("doctor")
    assert (status == 0) == pictures_pass == ("FAIL" not in out) and "ok    Compiled training step" in out
