"""Mistakes, and settings that would do nothing, get a line that names them."""

import gzip
import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

import habitat_sdb
from habitat_sdb.common import files
from habitat_sdb.common.errors import UserError
from tests.small_runs import BRIEF, write_data

PROGRAM = """
import atexit, os, runpy, sys
atexit.register(lambda: print(os.environ["TORCHINDUCTOR_CACHE_DIR"], "torch" in sys.modules))
runpy.run_module("habitat_sdb", run_name="__main__")
"""
TRAIN = " ".join(["train demo", *BRIEF])
ROUND = "train demo_pfednavi federated.rounds=1 federated.local_epochs=0.01 eval.episodes=2"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{ROUND} privacy.noise=8 privacy.max_epsilon=1", "has no effect without privacy.mode"),
        ("train demo sdb.hypotheses=0 sdb.rank=4", "sdb.rank has no effect"),
        ("train demo train.discount=0.5", "train.discount has no effect"),
        (f"{ROUND} federated.method=alone privacy.mode=central", "privacy.mode has no effect"),
        ("eval run --checkpoint bset", "best, latest, previous"),
        ("eval run compile=true sdb.confident=0.5", "compile=true needs"),
        (f"{ROUND} privacy.clip=1", "privacy.clip has no effect"),
        ("federation serve keys demo_pfednavi privacy.noise=8", "privacy.noise has no effect"),
        (f"{TRAIN} habitat.task.lab_sensors.depth.type=PanoramaDepthSensor", "without train.runner=habitat"),
        (f"{TRAIN} benchmark.languages=[hi]", "without an RxR benchmark"),
        (f"{TRAIN} vision.jitter_m=0.3", "without vision.augment=true"),
        (f"{TRAIN} train.lr=???", "train.lr needs a value"),
        (f"{TRAIN} train.learning_rate=1e-3", "Did you mean train.lr?"),
        (f"{TRAIN} --data . --data nowhere", "nowhere is not a folder"),
        (f"{TRAIN} data.annotations=\\${{x}}", "holds ${"),
        ("train duet_sdb_r2", "Did you mean duet_sdb_r2r"),
        ("train", "required: EXPERIMENT. See"),
        ("eval run --runner batched habitat.environment.max_episode_steps=1", "no effect under --runner batched"),
        ("eval run benchmark.languages=[hi]", "without an RxR benchmark"),
        ("eval run data=3 --data .", "data is a section"),
        ("eval run benchmark=r2r", "cannot change after training"),
        ("eval run --split val", "The splits there are test, train, val_seen, val_unseen."),
        ("eval me/duet-sdb", "There is no run at me/duet-sdb"),
        ("eval run/config.yaml", "is not a checkpoint"),
        ("eval run/checkpoints/best.safetensors --checkpoint latest", "has no effect"),
        ("score run/predictions/val_unseen.json --dataset demo --split val_unseen --language hi", "has no effect"),
    ],
    ids=lambda text: text[-40:],
)
def test_a_mistake_is_named(line, message, small_run, refused):
    assert message in refused(*line.split())


def test_a_files_idle_setting_is_refused_too(refused, tmp_path):
    (tmp_path / "mine.yaml").write_text("experiment: demo_pfednavi\nprivacy: {max_epsilon: 1}")
    assert "privacy.max_epsilon has no effect" in refused(
        "train", tmp_path / "mine.yaml", *ROUND.split()[2:], "--out", tmp_path / "r"
    )


@pytest.mark.parametrize("address", ["999.1.1.1:80", "a..b:80"])
def test_an_address_that_no_certificate_can_name_is_refused(address, refused, tmp_path):
    pytest.importorskip("flwr")
    assert "IPv4 address" in refused("federation", "init", tmp_path, "--address", address, "--house", "a")


def test_test_records_among_others_are_refused(small_run, refused, tmp_path):
    folder = write_data(tmp_path, 0) / "datasets" / "demo"
    mixed = [
        record for split in ("val_unseen", "test") for record in json.loads((folder / f"DEMO_{split}.json").read_text())
    ]
    Path("mixed.json").write_text(json.dumps(mixed))
    assert "no goal in 3 of 6 records" in refused("eval", small_run, "--split", "mixed.json")


def test_a_cache_that_cannot_be_written_is_named(refused, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HABITAT_SDB_CACHE", str(tmp_path / "file" / "cache"))
    assert "HABITAT_SDB_CACHE" in refused("demo", "--out", tmp_path / "run")


def test_paths_mean_the_same_from_any_folder(small_data, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    shutil.copy(small_data / "datasets" / "demo" / "DEMO_train.json", "more.json")
    assert cli(*TRAIN.split(), "benchmark.augmented=more.json", "--data", small_data, "--out=~/run")[0] == 0
    monkeypatch.chdir(tmp_path / "run")
    assert cli("train", "config.yaml", "train.iterations=3", "--out", ".")[0] == 0
    monkeypatch.setenv("HABITAT_SDB_CACHE", "~/cache")
    assert files.cache_folder() == tmp_path / "cache"


def test_reading_json_takes_memory_for_the_file_and_not_for_the_limit(tmp_path, monkeypatch):
    (tmp_path / "small.json").write_text("[1]")
    with (tmp_path / "large.json").open("wb") as file:
        file.truncate(files.MAX_JSON_BYTES + 1)
    tracemalloc.start()
    try:
        assert files.read_json(tmp_path / "small.json", list) == [1]
        with pytest.raises(UserError, match="limit"):
            files.read_json(tmp_path / "large.json", list)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    monkeypatch.setattr(files, "MAX_JSON_BYTES", 1000)
    (tmp_path / "bomb.json.gz").write_bytes(gzip.compress(b" " * 1001))
    with pytest.raises(UserError, match="limit"):
        files.read_json(tmp_path / "bomb.json.gz", list)


def test_the_program_says_its_version_and_keeps_compiled_code_in_our_cache(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TORCHINDUCTOR_CACHE_DIR"}
    line = [sys.executable, "-c", PROGRAM, "--version"]
    printed = subprocess.check_output(line, env=environment | {"HABITAT_SDB_CACHE": str(tmp_path)}, text=True)
    assert printed.splitlines() == [f"habitat-sdb {habitat_sdb.__version__}", f"{tmp_path / 'inductor'} False"]


def test_a_scene_past_the_limit_is_refused_before_it_is_read(refused, tmp_path, monkeypatch):
    with (tmp_path / "large.obj").open("wb") as file:
        file.truncate((8 << 30) + 1)
    monkeypatch.delattr("mmap.mmap")
    assert "limit of 8 GiB" in refused("render", tmp_path / "large.obj", "--at", 0, 0, 0, "--out", tmp_path / "a.png")
