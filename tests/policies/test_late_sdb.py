"""Our late form of SDB, SDB's own learning rate, and the log's figures on hypotheses."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from habitat_sdb.common.errors import UserError
from habitat_sdb.envs.expert import NO_TARGET
from habitat_sdb.policies.base import HYPOTHESIS_CUES, HYPOTHESIS_LOGITS, HYPOTHESIS_WEIGHTS, HeadOutput
from habitat_sdb.policies.sdb.late import mixture
from habitat_sdb.runs.log import read_log
from habitat_sdb.trainers.hypothesis_log import hypothesis_sums, with_shares
from habitat_sdb.trainers.learner import Learner
from habitat_sdb.trainers.replay import Decisions
from habitat_sdb.trainers.trajectory import Labels
from tests.helpers import CPU, play, start, stored_weights, tiny_model
from tests.small_runs import BRIEF

LATE = "sdb.form=late"


def test_cross_entropy_of_the_mixture_is_the_mixture_loss():
    torch.manual_seed(0)
    logits = torch.randn(3, 2, 4)
    logits[:, 0, 2] = logits[:, 1] = -torch.inf
    logits.requires_grad_()
    weights = torch.randn(2, 3).softmax(1)
    mixed = mixture(logits, weights.log())
    loss = F.cross_entropy(mixed[0], torch.tensor(1))
    torch.testing.assert_close(loss, -sum(weights[0, k] * logits[k, 0].softmax(0)[1] for k in range(3)).log())
    assert torch.equal(mixed.isfinite(), logits[0].isfinite())
    assert torch.autograd.grad(loss, logits)[0].isfinite().all()


@pytest.mark.parametrize("policy", [[], ["policy=goat"], ["policy=envdrop"]])
def test_each_slot_is_the_backbones_score_of_its_own_shift(policy, env, episodes):
    model = tiny_model(*policy, LATE)
    late = model.policy
    instruction = late.prepare(late.encode_instruction(*model.tokenizer([e.instruction for e in episodes], CPU)))
    history, memory = late.begin(instruction, torch.arange(len(episodes)))
    evidence, _ = late.encode_evidence(env.observe(start(env, episodes)), history)
    output = late.head(instruction, evidence, memory)

    expected = [late.backbone.head(instruction, evidence, memory.backbone).logits_BA]
    cross_modal = late.backbone.run_cross_modal(instruction, evidence, memory.backbone)
    for slot in range(2):
        streams = []
        for tokens in cross_modal.streams:
            gates = late.shifts.gates(tokens[:, :1]).sigmoid().chunk(2, 2)[slot]
            streams.append(tokens + (tokens @ late.shifts.reduce[slot] * gates) @ late.shifts.restore[slot])
        expected.append(late.backbone.score_cross_modal(cross_modal._replace(streams=tuple(streams))).logits_BA)
    expected = torch.stack(expected, 1)
    torch.testing.assert_close(output.extras[HYPOTHESIS_LOGITS], expected, atol=1e-3, rtol=1e-3)
    mixed = (output.extras[HYPOTHESIS_WEIGHTS][..., None] * expected.softmax(2)).sum(1)
    torch.testing.assert_close(output.logits_BA.exp(), mixed, atol=1e-3, rtol=1e-3)


def test_the_cross_modal_layers_run_once_a_step_on_one_row_for_each_episode(env, episodes):
    model = tiny_model(LATE)
    rows = []
    model.policy.backbone.global_encoder.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    steps = play(model, env, episodes)
    assert rows == [len(step.rows) for step in steps]
    first, second = (step.extras[HYPOTHESIS_CUES][..., 2] for step in steps[:2])
    assert not first.any() and second.all()


@pytest.mark.parametrize(
    "experiment", [["demo_reverie"], ["demo_reverie", "policy=goat"], ["demo", "policy=navgpt2"]], ids=" ".join
)
def test_it_resumes_and_both_runners_agree(experiment, cli, tmp_path):
    train = ["train", *experiment, LATE, "train.batch_size=3", "eval.episodes=6", "train.schedule=constant"]
    train.append("benchmark.validation_splits=[val_unseen]")
    for name, iterations in (("whole", 2), ("parts", 1), ("parts", 2)):
        status, _, err = cli(*train, f"train.iterations={iterations}", "--out", tmp_path / name)
        assert status == 0, err
    torch.testing.assert_close(stored_weights(tmp_path / "parts"), stored_weights(tmp_path / "whole"))
    reports = [cli("eval", tmp_path / "whole", "--runner", runner, "--json")[1] for runner in ("batched", "habitat")]
    batched, in_habitat = (Path(json.loads(report)["predictions"]).read_text() for report in reports)
    assert batched == in_habitat
    last = [row for row in read_log(tmp_path / "whole") if row["kind"] == "train"][-1]
    assert 0 < last["hypothesis_distance"] < 1


@pytest.mark.parametrize(
    ("setting", "theirs"),
    [
        ("sdb.form=late", "sdb.form=paper"),
        ("sdb.hypotheses=0", "sdb.hypotheses=3"),
        ("sdb.hypotheses=4", "sdb.hypotheses=3"),
    ],
)
def test_starting_from_another_sdb_names_the_setting(setting, theirs, small_run, small_data, cli, tmp_path):
    status, _, err = cli("train", "demo", *BRIEF, setting, f"train.init={small_run}", "--data", small_data)
    assert status != 0 and f"was trained with {theirs}," in err


def test_what_the_late_form_cannot_use_is_refused(refused, cli, small_data, tmp_path):
    train = ["train", "demo", *BRIEF, LATE]
    where = ["--data", small_data, "--out", tmp_path / "run"]
    assert "sdb.form=paper" in refused(*train, "sdb.regularise=false", *where)
    assert "2 or more" in refused(*train, "sdb.hypotheses=1", *where)
    with pytest.raises(UserError, match="both branches"):
        tiny_model(LATE, "policy.fusion=local")
    assert cli(*train, *where)[0] == 0
    assert "sdb.form=paper" in refused("eval", tmp_path / "run", "sdb.execution=soft")


@pytest.mark.parametrize("form", ["paper", "late"])
@pytest.mark.parametrize(("rates", "moves"), [(("0", "0.01"), "sdb"), (("0.01", "0"), "backbone")])
def test_sdb_and_its_backbone_each_follow_their_own_rate(form, rates, moves, env, episodes):
    settings = [f"train.lr={rates[0]}", f"sdb.lr={rates[1]}", "sdb.loss_scale_lr=0", "train.batch_size=2"]
    model = tiny_model(f"sdb.form={form}", *settings)
    before = {name: tensor.clone() for name, tensor in model.policy.state_dict().items()}
    Learner(model, env).step(episodes, 0, 0)
    changed = [name for name, tensor in model.policy.state_dict().items() if not torch.equal(tensor, before[name])]
    assert {"backbone" if name.startswith("host.") else "sdb" for name in changed} == {moves}


def test_the_log_counts_labelled_decisions_and_picks_the_best_slot_over_all_batches():
    def sums(moves, chosen, targets, counted):
        logits = F.one_hot(torch.tensor(moves), 3).log()
        extras = {HYPOTHESIS_LOGITS: logits, HYPOTHESIS_WEIGHTS: F.one_hot(torch.tensor(chosen), 2).float()}
        labels = Labels(torch.tensor(targets), None, None, None)
        return hypothesis_sums(Decisions(HeadOutput(None, extras), None, labels, None, 0), torch.tensor(counted))

    # Slot 0 is always right in the first batch, and slot 1 in the second.
    first = sums([[1, 2], [1, 1], [0, 2]], [0, 1, 0], [1, 1, NO_TARGET], [True, True, True])
    second = sums([[0, 2], [0, 1], [2, 1]], [0, 0, 0], [2, 1, 2], [True, True, False])
    assert with_shares({"loss": 7, **{name: float(first[name] + second[name]) for name in first}}) == {
        "loss": 7,
        "hypothesis_distance": 0.75,
        "hypothesis_disagreement": 0.75,
        "chosen_hypothesis_accuracy": 0.5,
        "best_fixed_hypothesis_accuracy": 0.75,
    }
