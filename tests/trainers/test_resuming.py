"""Runs that are killed, signalled, damaged or short of room."""

import multiprocessing
import os
import random
import resource
import signal
import time

import pytest
import torch

from habitat_sdb.cli.main import main
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.log import read_log
from habitat_sdb.trainers import prediction
from habitat_sdb.trainers.learner import Learner
from tests.helpers import stored_weights

SHORT = ["train.batch_size=2", "eval.episodes=4", "benchmark.validation_splits=[val_seen]", "train.schedule=constant"]
RUNS = {
    "central": ["demo", *SHORT, "policy.dropout=0.1", "train.iterations=6", "train.validate_every=2"],
    "federated": [
        *["demo_pfednavi", *SHORT, "federated.clients=[demo00,demo01,demo02]", "federated.participation=0.7"],
        *[
            "federated.rounds=4",
            "federated.checkpoint_every=2",
            "federated.local_epochs=0.02",
            "federated.w_max_steps=2",
        ],
    ],
}
RUNS["fine_tuned"] = [*RUNS["federated"], "federated.method=fedvln_finetune", "federated.finetune_epochs=0.02"]
RUNS["fine_tuned"].remove("federated.w_max_steps=2")
KILLS = int(os.environ.get("HABITAT_SDB_KILLS", 4))
EXACT = {"atol": 0, "rtol": 0}


def train(kind, out, *more):
    return main(["train", *RUNS[kind], *more, "--out", str(out)])


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return {kind: train(kind, folder / kind) or stored_weights(folder / kind) for kind in RUNS}


def in_a_process(work, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["habitat_sdb.trainers.table", "torch.utils.tensorboard", "torch._dynamo"])
    (process := context.Process(target=work, args=(dict(os.environ), torch.get_num_threads(), *arguments))).start()
    return process


def train_until_a_write(environment, threads, kind, out, count, more):
    """Dies with its `count`th file written but not yet in place, be it a checkpoint's or the cache's."""
    os.environ.update(environment)
    torch.set_num_threads(threads)
    replace, left = os.replace, iter(range(count - 1, -1, -1))
    os.replace = lambda *paths: replace(*paths) if next(left) else os.kill(os.getpid(), signal.SIGKILL)
    train(kind, out, *more)


@pytest.mark.parametrize("kind", ["central", "federated"])
def test_killed_runs_end_with_the_weights_of_an_uninterrupted_one(kind, tmp_path):
    # A camera of its own, so that the cache is cold and is written to as well.
    more = [f"vision.vfov_deg={60 + len(kind)}", f"train.iterations={8 * KILLS}", f"federated.rounds={4 * KILLS}"]
    rng, killed = random.Random(0), 0
    for attempt in range(KILLS):
        process = in_a_process(train_until_a_write, kind, tmp_path / "killed", rng.randint(1, 30), more)
        if attempt % 2:
            time.sleep(rng.uniform(0.3, 1.2))
            process.kill()
        process.join()
        killed += process.exitcode == -signal.SIGKILL
    assert killed == KILLS and train(kind, tmp_path / "killed", *more) == train(kind, tmp_path / "whole", *more) == 0
    torch.testing.assert_close(stored_weights(tmp_path / "killed"), stored_weights(tmp_path / "whole"), **EXACT)
    assert [row["step"] for row in read_log(tmp_path / "killed")] == [
        row["step"] for row in read_log(tmp_path / "whole")
    ]
    assert not list((tmp_path / "killed" / "checkpoints").rglob(".*"))


@pytest.mark.parametrize("kind", RUNS)
@pytest.mark.parametrize(
    ("number", "during"),
    [(signal.SIGTERM, "training"), (signal.SIGINT, "training"), (signal.SIGUSR1, "the last validation")],
)
def test_a_signal_checkpoints_and_leaves(kind, number, during, whole, tmp_path, monkeypatch, capsys):
    owner, name, at = (
        (Learner, "step", 5 if kind == "central" else 12)
        if during == "training"
        else (prediction, "_batches", 3 + (kind != "central"))
    )
    # A shell starts a background job, as this suite may be, with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    original, calls = getattr(owner, name), iter(range(1, 1000))
    with monkeypatch.context() as patched:
        patched.setattr(
            owner, name, lambda *given: (next(calls) == at and os.kill(os.getpid(), number), original(*given))[1]
        )
        assert train(kind, tmp_path) == 75 and "Stopped on request" in capsys.readouterr().err
    expected = {"training": [5] if kind == "central" else [1, 2]}.get(during, [6 if kind == "central" else 4])
    assert RunFolder(tmp_path).open("latest")[0].progress.step in expected
    assert train(kind, tmp_path) == 0 and RunFolder(tmp_path).open("latest")[0].progress.scores
    torch.testing.assert_close(stored_weights(tmp_path), whole[kind], **EXACT)


@pytest.mark.parametrize(("kind", "pattern"), [("central", "latest*"), ("federated", "clients/*.4.*")])
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_a_damaged_checkpoint_gives_way_to_the_previous_one(kind, pattern, damage, whole, tmp_path, capsys):
    train(kind, tmp_path)
    file = next((tmp_path / "checkpoints").glob(pattern))
    file.write_bytes(damage(file.read_bytes()))
    assert train(kind, tmp_path) == 0 and "damaged" in capsys.readouterr().err
    torch.testing.assert_close(stored_weights(tmp_path), whole[kind], **EXACT)


def test_a_changed_header_is_noticed(tmp_path, refused):
    train("central", tmp_path, "train.iterations=1")
    file = tmp_path / "checkpoints" / "best.safetensors"
    file.write_bytes(file.read_bytes().replace(b'rho\\": 0.5', b'rho\\": 0.7'))
    assert "damaged" in refused("eval", tmp_path)


@pytest.mark.parametrize("kind", ["central", "federated"])
def test_with_no_room_the_last_checkpoint_stays_usable(kind, whole, tmp_path, capsys):
    train(kind, tmp_path, "train.iterations=2", "federated.rounds=2")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        assert train(kind, tmp_path) == 1 and "The last checkpoint is intact" in capsys.readouterr().err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert train(kind, tmp_path) == 0
    torch.testing.assert_close(stored_weights(tmp_path), whole[kind], **EXACT)
