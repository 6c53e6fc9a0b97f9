import pytest
import torch

from habitat_sdb.policies.base import HYPOTHESIS_WEIGHTS
from habitat_sdb.trainers.prediction import predict
from tests.helpers import logits_by_episode, play, tiny_model

POLICIES = [
    [],
    ["policy=envdrop"],
    ["policy=goat"],
    ["policy=navgpt2"],
    ["sdb.cues=[stability]"],
    ["sdb.selection=random"],
]


@pytest.mark.parametrize("settings", POLICIES)
@torch.no_grad()
def test_when_never_confident_it_is_fixed_k(settings, env, episodes):
    fixed = tiny_model(*settings, "policy.max_steps=3")
    adaptive = tiny_model(*settings, "policy.max_steps=3", "sdb.confident=1")
    adaptive.policy.threshold = 1.1  # past the range that the setting allows
    torch.testing.assert_close(
        *(logits_by_episode(play(m, env, episodes), 6) for m in (fixed, adaptive)), atol=1e-3, rtol=1e-3
    )


@torch.no_grad()
def test_only_unsure_episodes_pay_for_other_hypotheses(env, episodes):
    first = play(tiny_model("sdb.confident=0"), env, episodes)[0]
    certainty = first.logits_BA.softmax(1).amax(1)
    model, rows = tiny_model(f"sdb.confident={certainty.sort().values[2:4].mean()}"), []
    model.policy.backbone.global_head.register_forward_hook(lambda module, inputs, output: rows.append(len(output)))
    mixed, fixed = play(model, env, episodes)[0], play(tiny_model(), env, episodes)[0]
    sure = certainty >= model.config.sdb.confident
    assert rows[:2] == [6, 3 * 2] and mixed.extras[HYPOTHESIS_WEIGHTS][sure].tolist() == [[1, 0, 0]] * 3
    torch.testing.assert_close(mixed.logits_BA, torch.where(sure[:, None], first.logits_BA, fixed.logits_BA))


@pytest.mark.parametrize("setting", ["sdb.execution=hard", "sdb.execution=soft", "sdb.confident=0.2"])
def test_a_trace_names_the_move_of_each_hypothesis_and_the_one_that_was_made(setting, env, episodes):
    traces = predict(tiny_model(setting, "policy.max_steps=4"), env, episodes).traces
    decisions = [decision for trace in traces.values() for decision in trace]
    weighed = [decision for decision in decisions if decision.cues]
    assert weighed and (len(weighed) < len(decisions)) == ("confident" in setting)
    assert all(len(decision.hypothesis_moves) == (3 if decision.cues else 0) for decision in decisions)
    for decision in weighed:
        probabilities = {-1: decision.stop_probability, **decision.probabilities}
        if "soft" in setting:
            assert decision.chosen_hypothesis is None
        else:
            assert decision.hypothesis_moves[decision.chosen_hypothesis] == max(probabilities, key=probabilities.get)
