"""FedProx, FedPer, Ditto and FedALA against plain statements of their updates, and users' own strategies."""

import copy
import statistics

import pytest
import torch

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.federated import STRATEGIES, register_strategy
from habitat_sdb.runs.clients import NEW_CLIENT
from habitat_sdb.trainers.federated.client import client_update
from habitat_sdb.trainers.federated.factory import BUILT_IN, build_strategy
from habitat_sdb.trainers.federated.strategy import Strategy
from tests.helpers import tiny_model
from tests.trainers.test_federated_round import EXACT, Federation, strategy_for

RATE = 0.1
STEPS = 2  # The third client has six episodes, in batches of three.


def quadratic_loss(weights):
    return sum((tensor - 1).square().sum() for tensor in weights) / 2


@pytest.fixture
def on_a_quadratic(monkeypatch):
    """Makes a federation whose clients take plain SGD steps on a loss whose gradient is `weights - 1`."""

    def make(method, **settings):
        federation = Federation(method=method, **settings)
        learner = federation.learner
        policy = federation.model.policy
        learner.optimiser = torch.optim.SGD(policy.parameters(), RATE)

        def step(*_):
            learner.optimiser.zero_grad()
            quadratic_loss(policy.parameters()).backward()
            learner.optimiser.step()

        learner.step = step
        learner.take_means = lambda: {"teacher_loss": 0.0}
        return federation

    monkeypatch.setattr(
        "habitat_sdb.trainers.federated.strategy.LocalRound.imitation_loss",
        lambda local, _: quadratic_loss(local.policy.parameters()),
    )
    return make


def descend(start, anchor=None, strength=0):
    weights = dict(start)
    for _ in range(STEPS):
        weights = {n: w - RATE * (w - 1 + strength * (w - (anchor or start)[n])) for n, w in weights.items()}
    return weights


def head_of(weights):
    return {name: tensor for name, tensor in weights.items() if name.startswith("candidate_scoring")}


def test_fedprox_descends_the_loss_plus_a_pull_to_the_global_model(on_a_quadratic):
    federation = on_a_quadratic("fedprox", prox_mu=3)
    for _ in range(2):
        start = federation.weights
        torch.testing.assert_close(federation.round([2])[2].message.weights, descend(start, start, 3))


def test_only_fine_tuning_takes_its_share_of_the_rate():
    federation = Federation(method="fedvln_finetune", finetune_lr_factor=0.25)
    learner = federation.learner
    for fine_tune, factor in ((False, 1), (True, 0.25)):
        arguments = federation.strategy, federation.weights, NEW_CLIENT, federation.episodes[2], 1, 1
        client_update(learner, *arguments, fine_tune=fine_tune)
        assert learner.optimiser.param_groups[0]["lr"] == factor * federation.model.config.train.lr


def test_ditto_sends_fedavgs_update_and_pulls_its_own_model_to_the_global_one(on_a_quadratic):
    federation = on_a_quadratic("ditto", ditto_lambda=3)
    personal = federation.weights
    for _ in range(3):
        start = federation.weights
        personal = descend(personal, start, 3)
        update = federation.round([2])[2]
        torch.testing.assert_close((update.message.weights, update.state.weights), (descend(start), personal))


def test_fedper_continues_its_own_head_on_the_global_base_and_never_sends_it(on_a_quadratic):
    federation = on_a_quadratic("fedper")
    own = {n: w for n, w in federation.weights.items() if n.startswith(("candidate_scoring", "critic"))}
    for _ in range(2):
        trained = descend(federation.weights | own)
        own = {name: trained.pop(name) for name in own}
        update = federation.round([0, 2])[2]
        torch.testing.assert_close((update.message.weights, update.state.weights), (trained, own))


def test_fedala_fits_w_to_convergence_once_and_then_for_one_pass(on_a_quadratic):
    federation = on_a_quadratic("fedala", ala_lr=30, ala_sample=0.5, ala_threshold=1)
    assert "fusion_steps" not in federation.round()[2].report
    w = {name: torch.ones_like(tensor) for name, tensor in head_of(federation.weights).items()}
    for is_first_fit in (True, False):
        start = federation.weights
        own = head_of(federation.states[2].weights)
        losses = []
        while not losses or (is_first_fit and (len(losses) <= 10 or statistics.pstdev(losses[-10:]) >= 1)):
            blend = {n: own[n] + (start[n] - own[n]) * w[n] for n in own}
            losses.append(quadratic_loss(blend.values()).item())
            w = {n: (w[n] - 30 * (blend[n] - 1) * (start[n] - own[n])).clamp(0, 1) for n in own}
        expected = descend(start | {n: own[n] + (start[n] - own[n]) * w[n] for n in own})
        update = federation.round()[2]
        assert update.report["fusion_steps"] == len(losses)
        assert min(tensor.min() for tensor in w.values()) < 0.5
        torch.testing.assert_close(update.state.fusion, w, atol=1e-4, rtol=0)
        torch.testing.assert_close((update.message.weights, update.state.weights), (expected, expected))


def test_with_the_real_optimiser_nothing_of_dittos_personal_model_reaches_the_server():
    fedvln = Federation(method="fedvln")
    ditto = Federation(method="ditto")
    fedprox = Federation(method="fedprox", prox_mu=1)
    for federation in (fedvln, ditto, fedprox):
        federation.round([1, 2])
        federation.round([1, 2])
    torch.testing.assert_close(ditto.weights, fedvln.weights, **EXACT)
    assert not torch.equal(fedprox.weights["projection.weight"], fedvln.weights["projection.weight"])
    assert ditto.states[2].extra["projection.weight/step"] == ditto.states[2].optimiser["projection.weight/step"] == 4


@pytest.mark.parametrize("method", ["fedprox", "fedper", "ditto", "fedala"])
def test_the_order_of_clients_changes_nothing_and_no_stored_state_is_written_to(method):
    forward = Federation(method=method, ala_max_passes=2)
    backward = Federation(method=method, ala_max_passes=2)
    for _ in range(3):
        earlier = list(forward.states)
        copies = copy.deepcopy(earlier)
        message = forward.round([0, 1])[1].message
        backward.round([1, 0])
        torch.testing.assert_close(earlier, copies, **EXACT)
    torch.testing.assert_close((forward.weights, forward.states), (backward.weights, backward.states), **EXACT)
    assert set(message.weights) == set(forward.weights) - forward.strategy.private


def test_the_head_is_the_policys_own_unless_it_is_named():
    policy = tiny_model().policy
    assert {name.split(".")[1] for name in strategy_for("fedper", policy).private} == {
        "local_head",
        "global_head",
        "fusion_head",
    }
    assert all(".panorama." in name for name in strategy_for("fedper", policy, head=["panorama"]).private)
    with pytest.raises(UserError, match=r"federated\.head must list .*heads"):
        strategy_for("fedala", policy, head=["haeds"])


def test_a_users_strategy_is_checked_and_its_private_tensors_are_kept(request):
    class OwnBias(Strategy):
        name = "projection.bias"

        def __init__(self, config, policy):
            super().__init__(config, policy)
            self.private = frozenset([self.name])

    assert set(BUILT_IN) == set(STRATEGIES.built_in)
    with pytest.raises(UserError, match="'OwnBias' is not registered"):
        tiny_model("federated.method=OwnBias")
    register_strategy(OwnBias)
    request.addfinalizer(lambda: STRATEGIES.pop("OwnBias"))
    federation = Federation("policy=envdrop", "sdb.hypotheses=0", "federated.method=OwnBias")
    strategy = build_strategy(federation.model)
    update = client_update(federation.learner, strategy, federation.weights, NEW_CLIENT, federation.episodes[0], 1, 1)
    assert "projection.bias" in update.state.weights.keys() - update.message.weights.keys()
    OwnBias.name = "projection.bais"
    with pytest.raises(UserError, match=r"projection\.bais private"):
        build_strategy(federation.model)


def update_under(**members):
    """Returns a client's first update under a strategy whose class has these members."""
    federation = Federation("policy=envdrop", "sdb.hypotheses=0")
    strategy = type("Mine", (Strategy,), members)(federation.model.config.federated, federation.model.policy)
    return client_update(federation.learner, strategy, federation.weights, NEW_CLIENT, federation.episodes[0], 1, 1)


@pytest.mark.parametrize("kind", [set, list])
def test_private_tensors_that_the_class_itself_names_are_not_sent(kind):
    update = update_under(private=kind(["projection.bias"]))
    assert "projection.bias" in update.state.weights.keys() - update.message.weights.keys()


def test_a_strategy_that_personalises_keeps_its_models_and_is_named_if_they_cannot_be_stored():
    update = update_under(personalise=lambda self, local, trained, steps: {"projection.bias": torch.ones(1)})
    assert update.state.weights == {"projection.bias": 1}
    with pytest.raises(UserError, match="In Mine, personalise must return"):
        update_under(personalise=lambda *_: None)

    def counting(self, local):
        local.state = local.state._replace(extra={"visits": 1})

    with pytest.raises(UserError, match=r"In Mine, state\.extra must be"):
        update_under(initialise=counting)
