"""The tests are named after the readings in docs/sdb.md."""

import warnings

import pytest
import torch
import torch.nn.functional as F

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.randomness import NOISE_STREAM, uniform
from habitat_sdb.common.tensors import entropy, masked_mean
from habitat_sdb.configs.schema import SdbConfig
from habitat_sdb.policies.base import AUXILIARY_LOSS, HYPOTHESIS_CUES, HYPOTHESIS_WEIGHTS, Instruction
from habitat_sdb.policies.sdb.policy import Sdb, SdbDetail, for_expansion
from habitat_sdb.policies.sdb.regulariser import Regulariser, terms
from habitat_sdb.policies.sdb.selection import Controller
from habitat_sdb.trainers.feedback import Sample
from habitat_sdb.trainers.learner import Learner
from habitat_sdb.trainers.objectives import dagger_loss
from tests.helpers import CPU, logits_by_episode, play, start, tiny_model


@pytest.fixture
def first_step(env, episodes):
    """A wrapped model's inputs to its head at the start, and its bank of contexts."""

    def make(*overrides, **options):
        model = tiny_model(*overrides, **options)
        sdb = model.policy
        instruction = sdb.encode_instruction(*model.tokenizer([e.instruction for e in episodes], CPU))
        history, memory = sdb.begin(instruction, torch.arange(len(episodes)))
        evidence, _ = sdb.encode_evidence(env.observe(start(env, episodes)), history)
        bank = sdb.expansion(for_expansion(instruction), sdb.as_one_sequence(evidence), memory.step_B, memory.seed_B)
        return sdb, instruction, evidence, memory, bank

    return make


def backbone_logits(sdb, context, instruction, evidence):
    return sdb.backbone.head(Instruction(context, instruction.mask_BL), evidence, ()).logits_BA


def assert_same_episodes(ours, theirs, tolerance=1e-4):
    for a, b in zip(ours, theirs, strict=True):
        for step_a, step_b in zip(a, b, strict=True):
            assert step_a == pytest.approx(step_b, abs=tolerance)


def test_the_bank_is_equations_1_to_9_written_out(first_step):
    sdb, instruction, evidence, _, bank = first_step()
    evidence = sdb.as_one_sequence(evidence)
    module, shifts = sdb.expansion, sdb.expansion.shifts

    def attention(layer, queries, keys):
        key, value = layer.key_value(keys).chunk(2, 1)
        parts = zip(*(x.chunk(layer.heads, 1) for x in (layer.query(queries), key, value)), strict=True)
        return layer.output(torch.cat([(q @ k.T / q.size(1) ** 0.5).softmax(1) @ v for q, k, v in parts], 1))

    for b in range(3):
        T, E = instruction.tokens_BLH[b, instruction.mask_BL[b]], evidence.tokens_BNH[b, evidence.mask_BN[b]]
        s = shifts.summary(torch.cat([T.mean(0), E.mean(0), shifts.steps.weight[0]]))
        basis = shifts.reduce.weight.T @ shifts.rank_gates(s).sigmoid().diag() @ shifts.restore.weight.T
        assert torch.linalg.matrix_rank(basis) <= sdb.config.rank < T.size(1)
        pi, normed, dq = shifts.slot_gates(s).softmax(0), module.text_norm(T), [0, *shifts.offsets(s).chunk(2)]
        for k in range(3):
            aligned = attention(shifts.alignment, normed + dq[k], E)
            X = normed + pi[k] * normed @ basis + shifts.theta_gamma.sigmoid() * pi[k] * aligned if k else T
            Y = X + attention(module.attention, module.attention_norm(X) + dq[k], E)
            expected = Y + module.feedforward(module.feedforward_norm(Y))
            torch.testing.assert_close(bank[b, k, : len(T)], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("branch", ["global", "local"])
def test_s1_the_context_reaches_each_branch(first_step, branch):
    sdb, instruction, evidence, _, bank = first_step(f"policy.fusion={branch}")
    anchor, shifted = (backbone_logits(sdb, bank[:, slot], instruction, evidence) for slot in (0, 1))
    assert (anchor - shifted)[anchor.isfinite()].abs().max() > 1e-3


def test_s1_padding_changes_nothing(first_step):
    sdb, instruction, evidence, memory, bank = first_step()

    def padded(tokens, mask):
        return F.pad(tokens, (0, 0, 0, 3), value=9.0), F.pad(mask, (0, 3))

    tokens, mask = padded(instruction.tokens_BLH, instruction.mask_BL)
    longer = Instruction(tokens, mask, SdbDetail((), sdb.expansion.prepare(tokens)))
    torch.testing.assert_close(sdb.head(longer, evidence, memory)[:2], sdb.head(instruction, evidence, memory)[:2])
    sequence = sdb.as_one_sequence(evidence)
    tokens, mask = padded(sequence.tokens_BNH, sequence.mask_BN)
    wider = sequence._replace(tokens_BNH=tokens, mask_BN=mask)
    torch.testing.assert_close(sdb.expansion(for_expansion(instruction), wider, memory.step_B, memory.seed_B), bank)


def test_s2_folding_k_into_the_batch_equals_a_loop(first_step):
    sdb, instruction, evidence, memory, bank = first_step()
    looped = [
        torch.distributions.Categorical(logits=backbone_logits(sdb, H, instruction, evidence)) for H in bank.unbind(1)
    ]
    cues = sdb.head(instruction, evidence, memory).extras[HYPOTHESIS_CUES]
    torch.testing.assert_close(cues[..., 1], -torch.stack([slot.entropy() for slot in looped], 1))
    descriptors = masked_mean(bank, instruction.mask_BL[:, None])
    torch.testing.assert_close(cues[..., 0], F.cosine_similarity(descriptors, descriptors[:, :1], dim=2))
    torch.testing.assert_close(cues[..., 2], cues[..., 0])


@pytest.mark.parametrize(
    ("training", "overrides", "calls"),
    [(False, [], 1), (True, [], 2), (True, ["sdb.cues=[alignment,stability]"], 1), (True, ["sdb.hypotheses=1"], 1)],
)
def test_s2_head_calls_a_step(first_step, training, overrides, calls):
    sdb, *inputs, _ = first_step(*overrides)
    seen = []
    sdb.backbone.global_encoder.register_forward_hook(lambda *_: seen.append(1))
    sdb.train(training).head(*inputs)
    assert len(seen) == calls and sdb.backbone.training == training


def test_s2_confidence_is_finite_and_repeatable(first_step):
    logits = torch.tensor([[0.0, 0.0, -torch.inf], [3.0, -torch.inf, -torch.inf]], requires_grad=True)
    torch.testing.assert_close(entropy(logits), torch.tensor([0.693147, 0]))
    assert torch.autograd.grad(entropy(logits).sum(), logits)[0].isfinite().all()
    sdb, *inputs, _ = first_step("policy.dropout=0.5")
    first, second = (sdb.train().head(*inputs) for _ in range(2))
    assert torch.equal(first.extras[HYPOTHESIS_CUES], second.extras[HYPOTHESIS_CUES]) and not torch.equal(
        first.logits_BA, second.logits_BA
    )


@pytest.mark.parametrize("differentiable", [False, True])
def test_s2_confidence_passes_gradient_only_when_asked(first_step, differentiable):
    sdb, *inputs, _ = first_step(f"sdb.confidence_grad={differentiable}")
    sdb.train().head(*inputs).extras[HYPOTHESIS_CUES][..., 1].sum().backward()
    assert (sdb.backbone.global_head[0].weight.grad is not None) == differentiable


def test_s3_omega_and_the_floor_can_only_fall_and_slowly(env, episodes):
    for spread in (0.01, 1.0):
        regulariser = Regulariser(SdbConfig())
        regulariser(spread * torch.randn(5, 3, 16), torch.randn(5, 3).softmax(1)).sum().backward()
        assert regulariser.theta_omega.grad > 0 and regulariser.theta_floor.grad >= 0
    model = tiny_model("train.lr=0.01", "train.batch_size=2", scramble=False)
    learner = Learner(model, env)
    for step in range(10):
        learner.step(episodes, 0, step)
    assert 0.099 < model.policy.logged_scalars()["sdb_omega"] < 0.1 and model.config.sdb.rho == 0.5


@pytest.mark.parametrize(("rho", "second"), [(0.5, 0), (0.9, 1)])
def test_s4_rho_weighs_the_new_weights(rho, second):
    controller = Controller(SdbConfig(rho=rho))
    average = controller.smooth(torch.zeros(1, 3), torch.tensor([[0.8, 0.1, 0.1]]))
    assert average.argmax() == 0
    assert controller.smooth(average, torch.tensor([[0.3, 0.6, 0.1]])).argmax() == second


def test_s4_execution_carries_the_average_and_the_used_context(first_step):
    sdb, instruction, evidence, memory, bank = first_step("sdb.rho=0.25")
    descriptors = masked_mean(bank, instruction.mask_BL[:, None])
    first = sdb.head(instruction, evidence, memory)
    torch.testing.assert_close(
        first.memory.previous_BH, descriptors[range(6), first.extras[HYPOTHESIS_WEIGHTS].argmax(1)]
    )
    second = sdb.head(instruction, evidence, first.memory)
    expected = 0.75 * first.extras[HYPOTHESIS_WEIGHTS] + 0.25 * sdb.selector(second.extras[HYPOTHESIS_CUES])
    torch.testing.assert_close(second.extras[HYPOTHESIS_WEIGHTS], expected)


def test_s5_agreement_is_width_times_variance():
    descriptors = torch.randn(4, 3, 16)
    agreement, smoothness, shortfall = terms(descriptors, torch.full((4, 3), 1 / 3), torch.tensor(5.0))
    variance = descriptors.var(1, correction=0).mean(1)
    torch.testing.assert_close((agreement, shortfall), (16 * variance, 5 - variance))
    assert ((smoothness >= 3 * agreement) & (smoothness <= 9 * agreement)).all()


@pytest.mark.parametrize(("pull", "settles_at"), [(0.01, 0.01), (0.5 * 64, 0.0)])
def test_s5_default_weights_hold_the_floor_and_equal_ones_collapse(pull, settles_at):
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        regulariser = Regulariser(SdbConfig(agreement_weight=pull, smoothness_weight=pull))
    descriptors = (0.01 * torch.randn(1, 3, 64)).requires_grad_()
    optimiser = torch.optim.Adam([descriptors], 5e-4)
    for _ in range(600):
        optimiser.zero_grad()
        regulariser(descriptors, torch.full((1, 3), 1 / 3)).backward()
        optimiser.step()
    assert descriptors.var(1, correction=0).mean().item() == pytest.approx(settles_at, abs=1e-3)
    assert bool(warned) == (settles_at == 0)


def test_s6_zero_one_and_negative_hypotheses(env, episodes):
    bare, wrapped = tiny_model("sdb.hypotheses=0", scramble=False).policy, tiny_model(scramble=False).policy
    assert type(bare) is type(wrapped.backbone)
    torch.testing.assert_close(bare.state_dict(), wrapped.backbone.state_dict(), atol=0, rtol=0)
    single = tiny_model("sdb.hypotheses=1", "train.batch_size=3")
    single.policy.train()
    loss = dagger_loss(single, env, episodes, torch.arange(6))
    loss.total.backward()
    assert loss.parts["auxiliary_loss"] == 0
    assert all(parameter.grad.isfinite().all() for parameter in single.policy.parameters())
    with pytest.raises(UserError):
        SdbConfig(hypotheses=-1)


@pytest.mark.parametrize(("base", "training"), [("normalised", False), ("raw", False), ("raw", True)])
def test_s7_a_fresh_module_leaves_a_trained_backbone_alone(env, episodes, base, training):
    bare = tiny_model("sdb.hypotheses=0")
    wrapped = bare._replace(policy=Sdb(bare.policy, SdbConfig(shift_base=base)).train(training))
    expected, found = play(bare, env, episodes), play(wrapped, env, episodes)
    assert_same_episodes(logits_by_episode(found, 6), logits_by_episode(expected, 6))
    assert found.trajectories == expected.trajectories


def test_s7_training_wakes_every_tensor_and_parts_the_slots(env, episodes, first_step):
    model = tiny_model("train.lr=0.01", "train.batch_size=3", scramble=False)
    learner, awake = Learner(model, env), set()
    for step in range(6):
        learner.step(episodes, 0, step)
        awake |= {name for name, parameter in model.policy.named_parameters() if parameter.grad.any()}
    assert set(dict(model.policy.named_parameters())) - awake <= {"controller.score.bias", "regulariser.theta_floor"}
    _, instruction, evidence, memory, _ = first_step()
    instruction = instruction._replace(detail=model.policy.expansion.prepare(instruction.tokens_BLH))
    bank = model.policy.expansion(instruction, model.policy.as_one_sequence(evidence), memory.step_B, memory.seed_B)
    assert (bank[:, 1] - bank[:, 2]).abs().max() > 1e-3


def test_s8_only_the_offsets_give_the_slots_their_own_directions(first_step):
    sdb, instruction, evidence, memory, _ = first_step()

    def angle_between_shifts():
        texts, _ = sdb.expansion.hypotheses(
            for_expansion(instruction), sdb.as_one_sequence(evidence), memory.step_B, memory.seed_B
        )
        assert torch.equal(texts[:, 0], instruction.tokens_BLH)
        shifts = (texts[:, 1:] - instruction.detail.expansion.normed_BLH[:, None]).flatten(2)
        return 1 - F.cosine_similarity(shifts[:, 0], shifts[:, 1])

    assert angle_between_shifts().min() > 1e-4
    for parameter in sdb.expansion.shifts.alignment.output.parameters():
        torch.nn.init.zeros_(parameter)
    assert angle_between_shifts().abs().max() < 1e-5


@pytest.mark.parametrize("variant", [[], ["sdb.expansion=noise"], ["sdb.selection=random"]])
def test_s9_an_episode_is_the_same_alone_in_a_batch_and_after_another(env, episodes, variant):
    model = tiny_model(*variant)
    together = logits_by_episode(play(model, env, episodes), 6)
    alone = [logits_by_episode(play(model, env, [episode]), 1)[0] for episode in episodes]
    assert_same_episodes(alone, together)
    assert len(set(map(len, together))) > 1


def test_s9_steps_past_the_table_use_its_last_row(first_step):
    sdb, instruction, evidence, memory, _ = first_step()
    banks = [
        sdb.expansion(for_expansion(instruction), sdb.as_one_sequence(evidence), memory.step_B + step, memory.seed_B)
        for step in (98, 99, 500)
    ]
    assert torch.equal(banks[1], banks[2]) and not torch.equal(banks[0], banks[1])


def test_s10_the_regulariser_is_summed_over_live_steps_like_the_action_loss(env, episodes):
    model = tiny_model("train.batch_size=3", "train.teacher_weight=0.2", "train.sample_weight=1")
    model.policy.train()
    loss, expected = dagger_loss(model, env, episodes, torch.arange(6)), 0
    for number, episode in enumerate(episodes):
        played = play(model, env, [episode], Sample(int(number < 3), "spl"), torch.tensor([number]))
        alone = sum(choice.extras[AUXILIARY_LOSS].item() for choice in played)
        expected += (0.2 if number < 3 else 1) * alone / 3
    actions = 0.2 * loss.parts["teacher_loss"] + loss.parts["sample_loss"]
    assert expected > 1e-3 and (loss.total - actions).item() == pytest.approx(expected, abs=1e-5)


def test_s10_execution_uses_one_context_and_training_the_blend(first_step):
    sdb, instruction, evidence, memory, bank = first_step()
    each = torch.stack([backbone_logits(sdb, H, instruction, evidence) for H in bank.unbind(1)], 1)
    executed = sdb.head(instruction, evidence, memory)
    weights = executed.extras[HYPOTHESIS_WEIGHTS]
    torch.testing.assert_close(executed.logits_BA, each[range(6), weights.argmax(1)])
    blend = backbone_logits(sdb, (weights[..., None, None] * bank).sum(1), instruction, evidence)
    torch.testing.assert_close(sdb.train().head(instruction, evidence, memory).logits_BA, blend)
    assert not torch.allclose(blend, (weights[..., None] * each).sum(1), atol=1e-4)
    soft, *inputs, _ = first_step("sdb.execution=soft")
    torch.testing.assert_close(soft.head(*inputs).logits_BA, blend)


def test_s12_random_selection_is_uniform_and_repeatable(first_step):
    sdb, instruction, evidence, memory, _ = first_step("sdb.selection=random")
    assert "sdb_selection" not in sdb.parameter_groups()

    def choices():
        steps = (memory._replace(step_B=memory.step_B + step) for step in range(100))
        return torch.cat([sdb.head(instruction, evidence, step).extras[HYPOTHESIS_WEIGHTS] for step in steps])

    first = choices()
    assert torch.equal(first, choices()) and (first.amax(1) == 1).all()
    torch.testing.assert_close(first.mean(0), torch.full((3,), 1 / 3), atol=0.06, rtol=0)


def test_s12_noise_is_fresh_each_step_and_spares_the_anchor(first_step):
    sdb, instruction, evidence, memory, _ = first_step("sdb.expansion=noise")
    first, second = (
        sdb.expansion.hypotheses(
            for_expansion(instruction), sdb.as_one_sequence(evidence), memory.step_B + t, memory.seed_B
        )[0]
        for t in (0, 1)
    )
    noise = [texts[:, 1:] - instruction.detail.expansion.normed_BLH[:, None] for texts in (first, second)]
    assert torch.equal(first[:, 0], instruction.tokens_BLH) and noise[0].std().item() == pytest.approx(0.1, abs=0.005)
    assert torch.corrcoef(torch.stack(noise).flatten(1))[0, 1].abs() < 0.06


def test_s12_draws_pass_a_test_of_uniformity():
    from scipy.stats import kstest

    assert kstest(uniform(torch.arange(300), 3, NOISE_STREAM, (300,)).flatten(), "uniform").pvalue > 0.01


@pytest.mark.parametrize("removed", [0, 1, 2])
def test_s12_a_removed_cue_is_zero_and_a_removed_regulariser_absent(first_step, removed):
    kept = [cue for index, cue in enumerate(SdbConfig().cues) if index != removed]
    sdb, *inputs, _ = first_step(f"sdb.cues={kept}", "sdb.regularise=false")
    extras = sdb.train().head(*inputs).extras
    assert extras[HYPOTHESIS_CUES].flatten(0, 1).any(0).tolist() == [index != removed for index in range(3)]
    assert AUXILIARY_LOSS not in extras
