"""tests/assets/format_N holds runs that the release with that format wrote. They must never be regenerated."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from habitat_sdb.runs.checkpoint import FORMAT_VERSION
from habitat_sdb.runs.folder import RunFolder
from tests.helpers import CPU, logits_by_episode, make_env, play

ASSETS = Path(__file__).parents[1] / "assets"
RUNS = [f"format_{version}/{kind}" for version in range(1, FORMAT_VERSION + 1) for kind in ("central", "federated")]


def first_logits(run, houses, episodes):
    checkpoint, config = RunFolder(run).open("latest")
    model = checkpoint.model(config, CPU)
    model.enter("demo00")
    with torch.no_grad():
        steps = logits_by_episode(play(model, make_env(houses, model.feature_width), episodes[:1]), 1)[0]
    return list(steps[0].values())


@pytest.mark.parametrize("run", RUNS)
def test_a_stored_run_gives_the_logits_that_it_gave(run, houses, episodes):
    expected = json.loads((ASSETS / run / "logits.json").read_text())
    assert first_logits(ASSETS / run, houses, episodes) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("run", RUNS)
def test_a_stored_run_resumes(run, cli, tmp_path):
    copy = shutil.copytree(ASSETS / run, tmp_path / "run")
    assert cli("train", copy / "config.yaml", "train.iterations=3", "federated.rounds=3", "--out", copy)[0] == 0
    assert RunFolder(copy).open("latest")[0].progress.step == 3
