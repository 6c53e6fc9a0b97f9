"""Users' loss terms, cues and extras meet one step's live episodes, however the policy learns."""

import pytest
import torch

from habitat_sdb.common import plugins
from habitat_sdb.common.errors import UserError
from habitat_sdb.trainers import rollout
from habitat_sdb.trainers.feedback import teacher
from habitat_sdb.trainers.objectives import dagger_loss
from tests.helpers import play, tiny_model

TAUGHT = ["sdb.hypotheses=0", "train.sample_weight=0", "train.batch_size=6", "train.loss_terms.own=1"]


def loss_of(model, env, episodes):
    model.policy.train()
    return dagger_loss(model, env, episodes, torch.arange(6)).parts["auxiliary_loss"].item()


@pytest.mark.parametrize("static", [False, True])
def test_a_term_that_looks_across_the_batch_sees_one_step_and_no_padding(static, env, episodes, monkeypatch):
    def own(logits, targets, extras):
        return logits[:, 0].mean().expand(len(logits)) ** 2

    monkeypatch.setitem(plugins.LOSS_TERMS, "own", own)
    model = tiny_model(*TAUGHT)
    expected = sum(own(step.logits_BA, None, {}).sum().item() for step in play(model, env, episodes, teacher)) / 6
    monkeypatch.setattr(rollout, "runs_statically", lambda *arguments: static)
    assert loss_of(model, env, episodes) == pytest.approx(expected, rel=1e-4)


def test_a_policys_own_extras_may_have_any_form_at_any_step(env, episodes, monkeypatch):
    def own(logits, targets, extras):
        return extras["growing"][:, -1] * extras["scalar"] + extras.get("first", 0)

    monkeypatch.setitem(plugins.LOSS_TERMS, "own", own)
    model, sizes = tiny_model(*TAUGHT), []
    model.policy.replayable, head = False, model.policy.head

    def with_extras(*arguments):
        output = head(*arguments)
        sizes.append(len(output.logits_BA))
        extras = {"growing": torch.ones(sizes[-1], len(sizes)), "scalar": torch.tensor(2.0)}
        once = dict.fromkeys(("first", "auxiliary_loss"), torch.ones(6)) if len(sizes) == 1 else {}
        return output._replace(extras=extras | once)

    model.policy.head = with_extras
    assert loss_of(model, env, episodes) == pytest.approx(2 + 2 * sum(sizes) / 6)


def test_a_term_or_a_cue_of_the_wrong_shape_is_named(env, episodes, monkeypatch):
    monkeypatch.setitem(plugins.LOSS_TERMS, "own", lambda logits, targets, extras: logits[:, :1])
    monkeypatch.setitem(plugins.CUES, "flat", lambda hypotheses: hypotheses.previous_BH[:, 0])
    with pytest.raises(UserError, match=r"own must return a tensor of shape \(6,\), not \(6, 1\)"):
        loss_of(tiny_model(*TAUGHT), env, episodes)
    with pytest.raises(UserError, match=r"flat must return a tensor of shape \(6, 3\)"):
        play(tiny_model("sdb.cues=[flat]"), env, episodes)
