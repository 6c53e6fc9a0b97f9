"""A job can be followed from its log, and one that was stopped never looks finished."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from habitat_sdb.common import preemption
from habitat_sdb.runs import log
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.trainers import startup
from tests.small_runs import BRIEF

STAMP = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d  "
ROUNDS = ["trainer=federated", "federated.rounds=3", "federated.local_epochs=0.1", "federated.w_max_steps=1"]


@pytest.fixture
def train(small_data, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *settings: cli("train", "demo", *BRIEF, "--data", small_data, "--out", "run", *settings)


@pytest.fixture
def stop_at(monkeypatch):
    """Has SIGTERM arrive once, when a line of this kind is logged."""

    def arm(step, kind):
        write, once = log.RunLog.write, iter([True])

        def watched(self, *line):
            if line[:2] == (step, kind) and next(once, False):
                os.kill(os.getpid(), signal.SIGTERM)
            write(self, *line)

        monkeypatch.setattr(log.RunLog, "write", watched)

    return arm


def test_a_redirected_log_shows_the_start_and_the_progress_and_the_run_keeps_it(train, small_data, monkeypatch):
    monkeypatch.setattr(log, "_QUIET_S", 0)
    err = train("train.iterations=4", "train.log_every=2")[2]
    assert re.match(
        rf"{STAMP}.* on the CPU .* parameters\n{STAMP}demo: 9 training episodes, 1 house;.*{small_data}", err
    )
    steps = re.findall(rf"{STAMP}Iteration (\d) of 4: (loss [\d.]+, )?[\d.]+ (?:a second|s each), [\d:]+ left", err)
    assert [(step, bool(loss)) for step, loss in steps] == [("1", False), ("2", True), ("3", False), ("4", True)]
    assert Path("run/log.txt").read_text().startswith(err) and "NVIDIA" not in err


def test_every_round_is_shown(train):
    err = train(*ROUNDS)[2]
    assert len(re.findall(r"Round \d of 3: loss", err)) == len(re.findall(r"Round \d: val_unseen SR", err)) == 3


def test_a_gpu_that_pytorch_cannot_use_is_announced(train, tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(startup, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert "GPU IS NOT IN USE" in train()[2] and "GPU" not in train("train.iterations=3", "device=cpu")[2]


def test_a_stopped_run_is_called_unfinished_wherever_it_is_shown(train, stop_at, cli):
    settings = ["train.iterations=5", "train.validate_every=1"]
    stop_at(2, "val_unseen")
    assert train(*settings)[0] == preemption.EXIT_STATUS
    label = "unfinished, at iteration 3 of 5"
    out = cli("eval", "run", "--split", "test")[1]
    assert label in out and "Submit" not in out and json.loads(cli("eval", "run", "--json")[1])["unfinished"] == label
    assert cli("report", "run")[0] == 0 and label in Path("report.html").read_text()
    status, _, err = train("--out", "tuned", "train.init=run")
    assert status == 1 and label in err

    # Ending it where it stands validates it.
    assert train(*settings, "train.iterations=3")[0] == 0
    assert "unfinished" not in cli("eval", "run")[1] and RunFolder("run").open("latest")[0].progress.scores


def test_a_stopped_federation_is_not_at_its_last_round(train, stop_at, cli):
    stop_at(1, "round")
    assert train(*ROUNDS)[0] == preemption.EXIT_STATUS
    cli("export", "run", "--house", "demo00", "--out", "own")
    for run in ("run", "own"):
        out = cli("eval", run)[1]
        assert "unfinished, at round 1 of 3" in out and "the last" not in out


def test_a_closed_pipe_saves_the_run(train, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w", buffering=1) as pipe, monkeypatch.context() as patched:
        patched.setattr(sys, "stderr", pipe)
        assert train()[0] == preemption.EXIT_STATUS
    assert RunFolder("run").open()[0].progress.step == 1


@pytest.mark.parametrize(("status", "requeued"), [(preemption.EXIT_STATUS, True), (0, False)])
def test_the_slurm_example_queues_a_stopped_run_again_and_not_a_finished_one(status, requeued, tmp_path):
    programs = {
        "srun": f"trap 'exit {status}' USR1; echo $$ > step; sleep 0.1; kill -USR1 $PPID; while :; do sleep 0.05; done",
        "scancel": "kill -USR1 $(cat step)",
        "scontrol": 'echo "$@" > requeued',
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    script = Path(__file__).parents[2] / "examples" / "train.sbatch"
    subprocess.run(["bash", script], cwd=tmp_path, env=environment, timeout=60)
    assert (tmp_path / "requeued").exists() == requeued
