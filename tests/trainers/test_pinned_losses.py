"""Loss curves and scores of short runs without dropout. A refactor must leave them as they are."""

import json
from pathlib import Path

import pytest

from habitat_sdb.runs.log import read_log

PINNED = Path(__file__).parents[1] / "assets" / "pinned_losses.json"
SHORT = ["train.iterations=5", "train.batch_size=3", "train.log_every=1", "train.warmup=0", "train.lr=3e-4"]
SHORT += ["eval.episodes=6", "benchmark.validation_splits=[val_unseen]"]
ENVDROP = ["policy=envdrop", "policy.feature_dropout=0", "sdb.hypotheses=0"]
GOAT = ["policy=goat", "policy.dictionary_episodes=20"]
ROUNDS = ["policy.feature_dropout=0", "federated.clients=[demo00,demo01]", "federated.participation=1"]
ROUNDS += ["federated.rounds=3", "federated.local_epochs=0.03"]
RUNS = {
    "duet": ["demo", "sdb.hypotheses=0"],
    "duet_teacher": ["demo", "sdb.hypotheses=0", "train.sample_weight=0"],
    "duet_local": ["demo", "sdb.hypotheses=0", "policy.fusion=local"],
    "duet_ndtw": ["demo", "sdb.hypotheses=0", "train.expert=ndtw"],
    "duet_paper": ["demo", "sdb.hypotheses=0", "protocol=paper"],
    "duet_sdb": ["demo"],
    "duet_sdb_objects": ["demo_reverie"],
    "goat": ["demo", *GOAT, "sdb.hypotheses=0"],
    "goat_sdb_objects": ["demo_reverie", *GOAT],
    "navgpt2": ["demo", "policy=navgpt2"],
    "envdrop": ["demo", *ENVDROP],
    "envdrop_paper": ["demo", *ENVDROP, "protocol=paper", "policy.mask_visited=true"],
    "envdrop_sdb": ["demo", *ENVDROP, "sdb.hypotheses=3"],
    "pfednavi": ["demo_pfednavi", *ROUNDS, "federated.w_max_steps=2"],
    "fedvln_paper": ["demo_fedvln", *ROUNDS, "protocol=paper"],
    "pretrain": ["demo_pretrain"],
    "pretrain_objects": ["demo_pretrain", "benchmark=demo_reverie"],
    "pretrain_goat": ["demo_pretrain", *GOAT, "pretrain.tasks=[mlm,sap,cfp]"],
    "speaker": ["demo_speaker", "speaker.feature_dropout=0"],
}


def curve(cli, name, run, *settings):
    """Each step's loss and gradient norm, and then the validation's path lengths, nDTW and losses."""
    status, _, err = cli("train", *RUNS[name], *SHORT, *settings, "--out", run)
    assert status == 0, err
    kept = ("loss", "grad_norm", "tl", "ndtw", "spl")
    return [{k: v for k, v in row.items() if k in kept or k.endswith("_loss")} for row in read_log(run)]


def assert_pinned(found, name):
    expected = json.loads(PINNED.read_text())[name]
    assert [row for row in found if row] == [pytest.approx(row, rel=2e-3, abs=1e-4) for row in expected]


@pytest.mark.parametrize("name", RUNS)
def test_losses_and_scores_are_the_pinned_ones(name, cli, tmp_path):
    assert_pinned(curve(cli, name, tmp_path), name)
