"""Each shortcut against the plain computation: padded tokens, ordinary autograd, the instruction read at every step."""

import pytest
import torch

from habitat_sdb.policies.duet.policy import Duet
from habitat_sdb.policies.layers import cpu_kernels, packing
from habitat_sdb.policies.layers.dropout import Dropout
from habitat_sdb.policies.layers.transformer import Attention
from habitat_sdb.trainers.learner import Learner
from tests.helpers import logits_by_episode, play, tiny_model

ENVDROP = ["policy=envdrop", "policy.feature_dropout=0"]
MODELS = {
    "duet": ["sdb.hypotheses=0"],
    "duet_local": ["sdb.hypotheses=0", "policy.fusion=local"],
    "duet_global": ["sdb.hypotheses=0", "policy.fusion=global"],
    "duet_sdb": [],
    "envdrop": [*ENVDROP, "sdb.hypotheses=0"],
    "envdrop_sdb": ENVDROP,
}


def one_step(settings, env, episodes, scale=1.0):
    model = tiny_model(*settings, "train.batch_size=3", "train.lr=0", "train.max_grad_norm=1e9")
    for weight in model.policy.parameters():
        weight.data *= scale
    with torch.no_grad():
        logits = logits_by_episode(play(model, env, episodes), len(episodes))
    learner = Learner(model, env)
    learner.step(episodes, 0, 0)
    gradients = {name: p.grad for name, p in model.policy.named_parameters() if p.grad is not None}
    return logits, learner.take_means(), gradients


@pytest.mark.parametrize("name", MODELS)
def test_logits_losses_and_gradients_are_the_plain_ones(name, env, episodes, monkeypatch):
    with monkeypatch.context() as plain:
        plain.setattr(Duet, "head", lambda s, i, *rest, head=Duet.head: head(s, i._replace(detail=()), *rest))
        expected = one_step(MODELS[name], env, episodes)
    monkeypatch.setattr(cpu_kernels, "PACKED_FROM_WIDTH", 0)
    monkeypatch.setattr(cpu_kernels, "SUMMED_FROM_ELEMENTS", 0)
    monkeypatch.setattr(cpu_kernels, "_ROWS_PER_PRODUCT", 20)
    # With such large weights, EnvDrop's recurrence multiplies a rounding error at every step.
    tolerance = 2e-3 if "envdrop" in name else 2e-4
    *outputs, gradients = one_step(MODELS[name], env, episodes)
    torch.testing.assert_close(outputs, expected[:2], atol=tolerance, rtol=tolerance)
    assert gradients.keys() == expected[2].keys()
    for key, plain in expected[2].items():
        assert (gradients[key] - plain).abs().max() <= tolerance * max(plain.abs().max(), 1), key


@pytest.mark.parametrize("onednn", {False, cpu_kernels._ONEDNN})
def test_a_large_layer_used_twice_gives_float64s_outputs_and_gradients(onednn, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_ONEDNN", onednn)
    torch.manual_seed(0)
    results, layer, inputs = [], cpu_kernels.Linear(1024, 1024), torch.randn(3, 7, 1024)
    for network, values in ((layer, inputs), (torch.nn.Linear(1024, 1024).double(), inputs.double())):
        network.load_state_dict(layer.state_dict())
        with cpu_kernels.summed_gradients():
            output = network(network(values.requires_grad_().transpose(0, 1)).tanh()[:2])
        results.append([output, *torch.autograd.grad(output.square().sum(), [values, *network.parameters()])])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4, check_dtype=False)


@pytest.mark.parametrize("name", ["duet_sdb", "envdrop_sdb"])
def test_bf16_gives_nearly_the_same_gradient_to_every_weight(name, env, episodes):
    # With larger weights EnvDrop's recurrence is chaotic, and any rounding turns its gradient.
    exact, halved = (
        one_step([*MODELS[name], "train.sample_weight=0", f"train.precision={precision}"], env, episodes, 0.3)[2]
        for precision in ("float32", "bf16")
    )
    assert exact.keys() == halved.keys()
    flat = [torch.cat([gradient.flatten() for gradient in run.values()]) for run in (exact, halved)]
    assert torch.cosine_similarity(*flat, dim=0) > 0.99 and not torch.equal(*flat)


def test_attention_written_out_for_dropout_equals_pytorchs_fused_one():
    attention, tokens = Attention(8, 2, dropout=1e-9), torch.randn(2, 5, 8)
    packed = packing.Packing(torch.arange(5) < torch.tensor([[5], [3]]), 8)
    arguments = tokens, packed, attention.keys_and_values(tokens, packed), packed.bias
    torch.testing.assert_close(attention.train()(*arguments), attention.eval()(*arguments))


def test_dropout_drops_its_share_and_follows_the_seed():
    dropout, ones = Dropout(0.3), torch.ones(200_000)
    torch.manual_seed(0)
    first, second = dropout(ones), dropout(ones)
    assert float((first == 0).float().mean()) == pytest.approx(0.3, abs=0.005) == 1 - 1 / float(first.max())
    torch.manual_seed(0)
    assert torch.equal(dropout.add_to(ones, ones), ones + first) and not torch.equal(first, second)
