"""Two processes under torchrun against one."""

import json
import subprocess
import sys

import pytest
import torch

from habitat_sdb.cli.main import main
from habitat_sdb.common import distributed
from habitat_sdb.data.episodes import Episode
from habitat_sdb.runs.log import read_log
from habitat_sdb.trainers.learner import EpisodeSampler
from tests.helpers import stored_weights

# With no learning rate and no clipping, Adam's first moment is a fixed sum of the steps' gradients.
STILL = ["train.lr=0", "train.max_grad_norm=1e9", "train.optimiser=adamw", "train.batch_size=5"]
STILL += ["train.iterations=2", "eval.episodes=20", "eval.batch_size=6", "benchmark.validation_splits=[val_unseen]"]
GOAT = ["policy=goat", "policy.dictionary_episodes=20"]
WITH_SDB = [*STILL, "sdb.loss_scale_lr=0"]
JOBS = {
    "dagger": ["demo_reverie", *WITH_SDB],
    "actor_critic": ["demo", "policy=envdrop", "policy.feature_dropout=0", *WITH_SDB],
    "augmented": ["demo", *GOAT, "vision.augment=true", "train.houses_at_once=3", *WITH_SDB],
    "pretrain": [
        "demo_pretrain",
        "benchmark=demo_reverie",
        *GOAT,
        "pretrain.tasks=[mlm,mrc,sap,cfp,og]",
        *STILL,
        "train.iterations=12",
    ],
    "speaker": ["demo_speaker", "speaker.feature_dropout=0", *STILL],
    "reasoning": ["demo", "policy=navgpt2", "trainer=reasoning", *STILL],
    "federated": [
        "demo_pfednavi",
        "federated.rounds=3",
        "federated.local_epochs=0.1",
        "federated.w_max_steps=2",
        "eval.episodes=20",
    ],
}


def run_all(folder, trained):
    # The first stage's only dropout is the Q-Former's own.
    torch.nn.Dropout.forward = lambda self, values: values
    torch.nn.functional.scaled_dot_product_attention = without_dropout(torch.nn.functional.scaled_dot_product_attention)
    with distributed.process_group():
        for name, job in JOBS.items():
            assert main(["train", *job, "--out", f"{folder}/{name}"]) == 0
        for runner in ("batched", "habitat"):
            main(["eval", trained, "eval.episodes=41", "eval.batch_size=8", "--runner", runner, "--json"])


def without_dropout(attend):
    return lambda query, key, value, attn_mask=None, dropout_p=0, **rest: attend(query, key, value, attn_mask, **rest)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    printed = {}
    for count in (1, 2):
        launch = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={count}",
        ]
        done = subprocess.run(
            [*launch, "-m", "tests.trainers.test_ranks", folder / str(count), folder / "1" / "dagger"],
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-3000:]
        printed[count] = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    return folder, printed


@pytest.mark.parametrize("job", JOBS)
def test_two_ranks_give_the_gradients_and_the_scores_of_one(job, runs):
    one, two = (runs[0] / count / job for count in "12")
    tolerance = 0 if job == "federated" else 1e-4
    torch.testing.assert_close(stored_weights(two), stored_weights(one), atol=tolerance / 10, rtol=10 * tolerance)
    for alone, together in zip(read_log(one), read_log(two), strict=True):
        if "sr" in alone:
            assert together == alone
        numbers = [key for key, value in alone.items() if isinstance(value, float) and "second" not in key]
        assert [together[key] for key in numbers] == pytest.approx([alone[key] for key in numbers], rel=1e-4, abs=1e-6)


def test_every_episode_is_evaluated_once_by_either_runner(runs):
    assert len(runs[1][2]) == 2
    for alone, together in zip(runs[1][1], runs[1][2], strict=True):
        assert alone["episodes"] == 41 and together["per_house"] == alone["per_house"]
        assert together["spl"] == pytest.approx(alone["spl"], abs=1e-12)


def test_grouping_by_house_holds_few_at_a_time_and_draws_each_episode_once():
    episodes = [Episode(str(number), f"house{number % 6}", "", 0, (0,)) for number in range(60)]
    batches = [EpisodeSampler(episodes, 0, 2).at(10, step) for step in range(6)]
    assert {len({episode.scan for episode in batch}) for batch in batches} == {2}
    assert len({episode.instr_id for batch in batches for episode in batch}) == 60


if __name__ == "__main__":
    run_all(*sys.argv[1:])
