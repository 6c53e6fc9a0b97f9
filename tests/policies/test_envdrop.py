import json
from pathlib import Path

import pytest
import torch

from habitat_sdb.policies.envdrop.checkpoint_adapter import EnvDropAdapter
from habitat_sdb.policies.layers.dropout import Dropout, FeatureDropout, dropout_off
from habitat_sdb.trainers.objectives import actor_critic_loss
from tests.helpers import CPU, logits_by_episode, play, seeded, tiny_model

REFERENCE = json.loads((Path(__file__).parents[1] / "assets" / "reference_envdrop.json").read_text())
SIZES = ["policy=envdrop", "policy.width=16", "policy.word_width=8", "policy.action_width=8", "policy.angle_width=8"]


def with_reference_weights(*overrides):
    plain = ["policy.max_over_padding=true", "policy.feature_dropout=0", "sdb.hypotheses=0", "train.batch_size=6"]
    model = tiny_model(*SIZES, *plain, *overrides)
    weights = {name: seeded(name, shape, 0.4) for name, shape in REFERENCE["shapes"].items()}
    EnvDropAdapter().load(model.policy, weights, model.config, Path("reference"))
    return model


def test_logits_and_trajectories_match_the_reference(env, episodes):
    choices = play(with_reference_weights(), env, episodes)
    assert choices.trajectories == [episode["trail"] for episode in REFERENCE["episodes"]]
    for steps, episode in zip(logits_by_episode(choices, 6), REFERENCE["episodes"], strict=True):
        # Our seventh decision is the forced stop, which the reference does not work out.
        for (stop, *moves), theirs in zip(map(dict.values, steps[:6]), episode["logits"], strict=True):
            assert [*moves, stop] == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize(("name", "teacher", "sample"), [("teacher", 0.2, 0), ("sampled", 0, 1)])
def test_losses_and_gradients_match_the_reference(env, episodes, name, teacher, sample):
    """For `sampled`, the reference was given the actions that these seeds draw."""
    model = with_reference_weights(f"train.teacher_weight={teacher}", f"train.sample_weight={sample}")
    model.policy.train()
    loss = actor_critic_loss(model, env, episodes, torch.arange(6)).total
    loss.backward()
    ours = {"loss": loss.item(), "word_gradient_norm": model.policy.text["words"].weight.grad.norm().item()}
    assert ours == pytest.approx(REFERENCE[name], abs=1e-4)


@pytest.mark.parametrize("hypotheses", [0, 3])
def test_an_episode_does_not_depend_on_its_batch(env, episodes, hypotheses):
    model = tiny_model(*SIZES, f"sdb.hypotheses={hypotheses}")
    for together, episode in zip(logits_by_episode(play(model, env, episodes), 6), episodes, strict=True):
        for ours, alone in zip(together, logits_by_episode(play(model, env, [episode]), 1)[0], strict=True):
            assert ours == pytest.approx(alone, abs=1e-4)


def test_a_fresh_sdb_leaves_envdrop_alone(env, episodes):
    from habitat_sdb.configs.schema import SdbConfig
    from habitat_sdb.policies.sdb.policy import Sdb

    bare = with_reference_weights()
    played = play(bare._replace(policy=Sdb(bare.policy, SdbConfig()).eval()), env, episodes)
    assert played.trajectories == [episode["trail"] for episode in REFERENCE["episodes"]]


@pytest.mark.parametrize(("policy", "keeps_end"), [("envdrop", True), ("duet", False)])
def test_a_long_instruction_is_cut_as_each_reference_cuts_it(policy, keeps_end):
    tokenizer = tiny_model(f"policy={policy}", "policy.max_tokens=5").tokenizer
    ids = tokenizer(["walk " * 20], CPU)[0][0].tolist()
    assert len(ids) == 5 and (ids[-1] == tokenizer.special_ids()[1]) == keeps_end


def test_dropout_keeps_its_rate_and_the_mean():
    torch.manual_seed(0)
    network = torch.nn.Sequential(FeatureDropout(0.3), Dropout(0.5))
    with dropout_off(network, FeatureDropout):
        assert (network(torch.ones(100_001)) == 0).float().mean().item() == pytest.approx(0.5, abs=0.01)
    dropped = network(torch.ones(301, 301))
    assert [(dropped == 0).float().mean().item(), dropped.mean().item()] == pytest.approx([0.65, 1], abs=0.015)
