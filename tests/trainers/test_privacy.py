import math

import numpy as np
import pytest
import torch
from scipy.stats import norm

from habitat_sdb.configs.federated import PrivacyConfig
from habitat_sdb.runs.log import read_log
from habitat_sdb.trainers.federated import privacy
from habitat_sdb.trainers.federated.server import Message, rejection_reason
from tests.helpers import stored_weights

START = {"a": torch.ones(30_000), "b": torch.zeros(2, 2)}


@pytest.mark.parametrize(
    ("weights", "examples", "fault"),
    [
        (START, 7, None),
        (START, 0, "count"),
        (START, 10**9, "count"),
        ({"a": START["a"]}, 7, "names"),
        (START | {"b": torch.zeros(4)}, 7, "shapes"),
        (START | {"b": torch.zeros(2, 2).double()}, 7, "types"),
        (START | {"b": torch.full((2, 2), math.nan)}, 7, "finite"),
    ],
)
def test_bad_updates_are_refused(weights, examples, fault):
    found = rejection_reason(Message(weights, examples), START, 1000)
    assert fault in found if fault else found is None


def test_an_update_is_clipped_and_its_noise_cannot_be_seeded():
    config = PrivacyConfig("local", clip=0.5, noise=3)
    far = Message({n: t + 1 for n, t in START.items()}, 99)
    clipped = privacy.clip_update(far, START, config)
    assert clipped.examples == 1
    assert math.hypot(*((clipped.weights[n] - t).norm() for n, t in START.items())) == pytest.approx(0.5, rel=1e-3)
    draws = [np.random.seed(0) or privacy.privatise_update(None, START, config).weights["a"] for _ in range(2)]
    assert draws[0].std() == pytest.approx(1.5, rel=0.05) and not torch.equal(*draws)
    assert np.random.random() == np.random.RandomState(0).random(), "numpy's global generator was disturbed"


def test_epsilon_is_a_close_upper_bound_on_the_gaussian_mechanisms_own():
    pytest.importorskip("dp_accounting")
    mu = 2 * math.sqrt(10) / 8  # ten releases, each of sensitivity 2 and deviation 8

    def delta(epsilon):
        return norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)

    reported = privacy.epsilon([8.0] * 10, 1e-5)
    assert delta(reported) <= 1e-5 < delta(0.85 * reported)


@pytest.mark.parametrize(("mode", "deviation"), [("central", 0.02 / 4), ("local", 0.02 / 2)])
def test_a_private_round_moves_by_its_noise_and_reports_epsilon(mode, deviation, cli, refused, tmp_path):
    pytest.importorskip("dp_accounting")
    train = [
        "train",
        "demo_fedvln",
        "federated.rounds=1",
        "federated.local_epochs=0.05",
        "train.lr=0",
        "eval.episodes=2",
    ]
    private = [f"privacy.mode={mode}", "privacy.clip=0.01", "privacy.noise=2"]
    assert "privacy.max_epsilon" in refused(*train, *private, "privacy.max_epsilon=1", "--out", tmp_path / "private")
    assert "epsilon 4.7" in cli(*train, *private, "--out", tmp_path / "private")[1]
    cli(*train, "--out", tmp_path / "plain")
    noisy, plain = (stored_weights(tmp_path / name)["latest.safetensors"] for name in ("private", "plain"))
    assert torch.cat([(noisy[name] - plain[name]).flatten() for name in plain]).std() == pytest.approx(
        deviation, rel=0.03
    )
    assert read_log(tmp_path / "private")[0]["epsilon"] == pytest.approx(4.73, abs=0.02)
