"""The round's two functions. The tests are named after the readings in docs/federated.md."""

import msgspec
import pytest
import torch
from torch.func import functional_call

from habitat_sdb.configs.federated import FederatedConfig
from habitat_sdb.policies.envdrop.policy import DECODER_GROUPS
from habitat_sdb.runs.clients import NEW_CLIENT, ClientState, ClientStore
from habitat_sdb.trainers.federated import personalise
from habitat_sdb.trainers.federated.client import client_update
from habitat_sdb.trainers.federated.factory import BUILT_IN
from habitat_sdb.trainers.federated.personalise import fit_alpha, fit_fusion, has_converged
from habitat_sdb.trainers.federated.server import Message, aggregate
from habitat_sdb.trainers.learner import Learner
from tests.helpers import make_env, random_episodes, random_house, tiny_model

EXACT = {"atol": 0, "rtol": 0}


def strategy_for(method, policy, **settings):
    return BUILT_IN[method](FederatedConfig(**settings), policy)


class Federation:
    def __init__(self, *overrides, method="pfednavi", **settings):
        houses = [random_house(seed) for seed in range(3)]
        self.model = tiny_model(
            *(overrides or ["policy=envdrop", "sdb.hypotheses=0"]), "train.batch_size=3", scramble=False
        )
        self.learner = Learner(self.model, make_env(houses))
        self.strategy = strategy_for(method, self.model.policy, **settings)
        self.episodes = [random_episodes([house], 2 + 2 * index) for index, house in enumerate(houses)]
        self.weights = {name: tensor.clone() for name, tensor in self.model.policy.state_dict().items()}
        self.states = [NEW_CLIENT] * 3
        self.rounds = 0

    def round(self, order=(0, 1, 2)):
        self.rounds += 1
        updates = {}
        for client in order:
            inputs = self.weights, self.states[client], self.episodes[client], self.rounds
            updates[client] = client_update(self.learner, self.strategy, *inputs, epochs=1)
            self.states[client] = updates[client].state
        self.weights = aggregate(self.weights, (u.message for u in updates.values() if u.message), 1.0)
        return updates


def quadratic(targets):
    parameters = {name: torch.nn.Parameter(torch.zeros(4)) for name in targets}
    return parameters, lambda _: sum((parameters[name] - target).square().sum() for name, target in targets.items())


def test_p1_alpha_is_a_sign_test_that_moves_no_weight():
    parameters, loss = quadratic({"better": 30.0, "worse": -30.0, "equal": 5.0})
    global_weights = {name: torch.zeros(4) for name in parameters}
    own = {"better": torch.ones(4), "worse": torch.ones(4), "equal": torch.zeros(4)}
    alpha = fit_alpha(parameters, {name: [name] for name in own}, global_weights, own, loss, FederatedConfig())
    assert alpha == pytest.approx({"better": 0.7, "worse": 0.3, "equal": 0.5}, abs=1e-3)
    assert (
        not any(tensor.any() for tensor in (*parameters.values(), *global_weights.values()))
        and own["worse"].eq(1).all()
    )


def test_p1_a_client_equal_to_the_global_model_fuses_only_the_projection():
    federation = Federation()
    federation.states[0] = ClientState(2, dict(federation.weights), {}, {})
    report = federation.round([0])[0].report
    assert report["fused"] == ["projection"] and report["alpha"] == dict.fromkeys(DECODER_GROUPS, 0.5)


@pytest.mark.parametrize(("w", "expected"), [(1.0, 3.0), (0.0, 7.0), (0.25, 6.0)])
def test_p2_w_is_the_share_of_the_global_model(w, expected):
    parameters, loss = quadratic({"a": 0.0})
    global_weights = {"a": torch.full((4,), 3.0)}
    own = {"a": torch.full((4,), 7.0)}
    fit_fusion(parameters, ["a"], global_weights, own, {}, loss, FederatedConfig(w_init=w, w_steps=0), False)
    assert parameters["a"].tolist() == [expected] * 4
    personalise.mix_into(parameters, global_weights, own, {"a": torch.tensor(1.0)})
    assert torch.equal(parameters["a"], own["a"])


def test_p2_the_chain_rule_gives_autograds_gradients(monkeypatch):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))
    inputs = torch.randn(5, 3)
    parameters = dict(network.named_parameters())
    groups = {layer: [f"{layer}.weight", f"{layer}.bias"] for layer in "02"}
    global_weights, own = ({name: torch.randn_like(p) for name, p in parameters.items()} for _ in range(2))
    seen = []
    monkeypatch.setattr(
        torch.optim.Adam, "step", lambda self: seen.append([p.grad for p in self.param_groups[0]["params"]])
    )
    config = FederatedConfig(alpha_steps=1)
    fit_alpha(parameters, groups, global_weights, own, lambda _: network(inputs).square().sum(), config)
    fit_fusion(parameters, parameters, global_weights, own, {}, lambda _: network(inputs).square().sum(), config, False)

    alpha = torch.full((2,), 0.5, requires_grad=True)
    trial = {
        n: (1 - a) * global_weights[n] + a * own[n]
        for a, names in zip(alpha, groups.values(), strict=True)
        for n in names
    }
    torch.testing.assert_close(
        seen[0], list(torch.autograd.grad(functional_call(network, trial, inputs).square().sum(), alpha))
    )
    w = {name: torch.full_like(p, 0.5, requires_grad=True) for name, p in parameters.items()}
    fused = {name: own[name] + w[name] * (global_weights[name] - own[name]) for name in w}
    torch.testing.assert_close(
        seen[1], list(torch.autograd.grad(functional_call(network, fused, inputs).square().sum(), [*w.values()]))
    )


def test_p2_w_moves_stays_in_range_and_survives_a_restart(tmp_path):
    federation = Federation()
    federation.round()
    federation.round()
    w = federation.states[1].fusion["projection.weight"]
    assert (w - 0.5).abs().mean() > 0.1 and 0 <= w.min() <= w.max() <= 1
    store = ClientStore(tmp_path, {}, 1e9)
    store.put("house", federation.states[1], "2")
    store.commit()
    torch.testing.assert_close(ClientStore(tmp_path, store.write_all(), 0).get("house"), federation.states[1], **EXACT)


def test_p3_a_clients_own_rounds_set_its_schedule():
    federation = Federation()
    for _ in range(6):
        federation.round([0])
    unused = {name: tensor.clone() for name, tensor in federation.states[0].weights.items()}
    first, second, third = (federation.round([1, 2])[1].report for _ in range(3))
    assert "alpha" not in first and 10 <= second["fusion_steps"] <= 50 and third["fusion_steps"] == 1
    torch.testing.assert_close(federation.states[0].weights, unused, **EXACT)
    assert not has_converged([10] * 5 + [9.8] * 5) and has_converged([10] * 5 + [9.95] * 5)
    sample = federation.strategy.sample_clients
    assert len(set(sample(list(map(str, range(61))), 0, 1))) == 12 and len(sample(["a"], 0, 1)) == 1


def test_p4_a_message_is_the_encoder_the_decoder_and_a_count():
    federation = Federation()
    before = federation.weights
    federation.round()
    message = federation.round()[1].message
    public = {name: p for name, p in federation.model.policy.named_parameters() if not name.startswith("critic")}
    assert message._fields == ("weights", "examples") and set(message.weights) == set(public) and message.examples == 4
    assert message.nbytes == 4 * sum(parameter.numel() for parameter in public.values())
    assert not torch.equal(federation.weights["projection.weight"], before["projection.weight"])
    assert torch.equal(federation.weights["critic.0.weight"], before["critic.0.weight"])
    assert not torch.equal(*(state.weights["critic.0.weight"] for state in federation.states[:2]))


def test_p4_the_critic_that_trains_is_the_clients_own():
    federation = Federation()
    federation.round()
    federation.states[0].weights["critic.3.bias"].fill_(40)
    assert federation.round()[0].state.weights["critic.3.bias"].item() == pytest.approx(40, abs=0.1)


def test_p5_groups_and_roles():
    policy = tiny_model("policy=envdrop", "sdb.hypotheses=0").policy
    strategy = strategy_for("pfednavi", policy)
    everything = strategy_for("pfednavi_all_layers", policy)
    assert (tuple(strategy.selectable), list(strategy.always_fused)) == (DECODER_GROUPS, ["projection"])
    assert not everything.selectable and everything.private == strategy.private
    assert {n for names in everything.always_fused.values() for n in names} == set(
        policy.state_dict()
    ) - strategy.private
    duet = strategy_for("pfednavi", tiny_model("policy.text_layers=2").policy)
    assert list(duet.selectable) == ["panorama", "local", "global", "heads", "sdb_expansion", "sdb_selection"]
    assert all(name.startswith("host.text.layers.1.") for name in duet.always_fused["projection"])


def test_p5_with_fusion_off_and_the_critic_shared_it_is_fedvln():
    fedvln = Federation(method="fedvln")
    stripped = Federation()
    stripped.strategy.private = frozenset()
    stripped.strategy.selectable = {}
    stripped.strategy.always_fused = {}
    for _ in range(3):
        fedvln.round()
        stripped.round()
    torch.testing.assert_close(stripped.weights, fedvln.weights, **EXACT)


@pytest.mark.parametrize(("rate", "expected"), [(1, 3), (2, 5)])
def test_p6_the_server_takes_a_size_weighted_step(rate, expected):
    messages = [Message({"w": torch.tensor(0.0)}, 1), Message({"w": torch.tensor(4.0)}, 3)]
    assert aggregate({"w": torch.tensor(1.0)}, messages, rate)["w"] == expected


@pytest.mark.parametrize("policy", [["policy=envdrop", "sdb.hypotheses=0"], ["policy=envdrop"], ["policy.dropout=0.1"]])
def test_p10_the_order_of_clients_changes_nothing(policy):
    forward = Federation(*policy)
    backward = Federation(*policy)
    for _ in range(3):
        reports = forward.round([0, 1, 2])[2].report, backward.round([2, 0, 1])[2].report
    torch.testing.assert_close((forward.weights, forward.states), (backward.weights, backward.states), **EXACT)
    assert reports[0]["iterations"] == 2 and all(alpha != 0.5 for alpha in reports[0]["alpha"].values())


def test_a_diverged_client_spoils_nothing():
    clean = Federation()
    poisoned = Federation()
    poisoned.learner.env.assets.panoramas._features[24:48] = torch.nan
    assert poisoned.round()[1].message is None and poisoned.states[1] is NEW_CLIENT
    clean.round([0, 2])
    torch.testing.assert_close(poisoned.weights, clean.weights, **EXACT)


def test_a_house_alone_sends_nothing_and_continues_its_own_model():
    federation = Federation(method="alone")
    start = federation.weights
    federation.round()
    federation.states[0].weights["projection.bias"].fill_(9)
    update = federation.round()[0]
    assert update.message.nbytes == 0 and update.state.weights["projection.bias"].min() > 8
    torch.testing.assert_close(federation.weights, start, **EXACT)


def test_a_client_reads_only_its_own_episodes():
    ours = Federation()
    other = Federation()
    other.episodes[0] = [msgspec.structs.replace(e, instruction="wait") for e in other.episodes[0]]
    torch.testing.assert_close(ours.round()[1].message.weights, other.round()[1].message.weights, **EXACT)
