"""The strategy interface, which holds all that tells one federated method from another, and the baselines."""

import math
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from habitat_sdb.common import preemption
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.plugins import AGGREGATORS
from habitat_sdb.common.timing import Stopwatch
from habitat_sdb.configs.federated import FederatedConfig
from habitat_sdb.data.episodes import Episode
from habitat_sdb.policies.base import Trainable
from habitat_sdb.runs.clients import ClientState, Weights, cloned
from habitat_sdb.trainers.federated import server
from habitat_sdb.trainers.learner import Learner
from habitat_sdb.trainers.objectives import imitation_loss

# The parameter groups that score the actions: EnvDrop's, and that of the policies with a graph map.
_HEAD_GROUPS = ("candidate_scoring", "heads")


@dataclass
class LocalRound:
    """What a strategy works with during one client's part of one round."""

    learner: Learner
    global_weights: Weights
    state: ClientState  # The client's state from its last round. A strategy may put a new one here.
    episodes: Sequence[Episode]
    seed: int
    report: dict[str, Any]  # The client's entry in the round's log.
    lr_factor: float = 1.0  # The share of `train.lr` that its steps take.
    stopwatch: Stopwatch = field(default_factory=lambda: Stopwatch("alpha", "fusion", "train"))

    @property
    def policy(self) -> Trainable:
        """The network that the client trains."""
        return self.learner.model.policy

    def imitation_loss(self, step: int) -> Tensor:
        """Returns the network's teacher-forced loss on the batch of this number, in an order apart from training's."""
        learner = self.learner
        batch, seed_B = learner.draw(self.episodes, learner.model.config.train.batch_size, self.seed + 1, step)
        with learner.forward_pass():
            return imitation_loss(learner.model, learner.env, batch, seed_B).total


class Strategy:
    """Federated averaging (FedAvg) of the whole model, which is FedVLN. Other methods override parts of it.

    The methods stand in the order in which a round calls them. One strategy serves all clients, so whatever a client
    must remember belongs in its `ClientState`.
    """

    # Whether every client fine-tunes the last global model, and keeps the result.
    fine_tunes = False
    # The names of the tensors that never leave their client.
    private: Set[str] = frozenset()

    def __init__(self, config: FederatedConfig, policy: Trainable) -> None:
        self.config = config
        self.participation = config.participation
        self.local_epochs = config.local_epochs
        parameters = policy.named_parameters(remove_duplicate=False)
        # Frozen tensors are the same everywhere, so they are neither sent nor stored.
        self.frozen = frozenset(name for name, parameter in parameters if not parameter.requires_grad)
        self._groups = _parameter_names_by_group(policy)
        self._roles = policy.federated_roles()

    @property
    def keeps_personal_model(self) -> bool:
        """Whether a client keeps a model of its own, which then serves in its house. A subclass may set it to True."""
        return bool(self.private) or type(self).personalise is not Strategy.personalise

    def sample_clients(self, clients: list[str], seed: int, round: int) -> list[str]:
        """Returns the clients that take part in a round: a uniform sample that depends only on the seed and round."""
        count = max(1, math.floor(self.participation * len(clients) + 1e-9))
        rng = np.random.default_rng([seed, 2, round])
        return sorted(rng.choice(clients, count, replace=False).tolist())

    def initialise(self, local: LocalRound) -> None:
        """Loads the weights that local training starts from: the global ones, and the client's private ones."""
        private = {name: tensor for name, tensor in local.state.weights.items() if name in self.private}
        local.policy.load_state_dict(local.global_weights | private)

    def train(self, local: LocalRound, steps: int) -> None:
        """Takes this many optimiser steps on the client's episodes."""
        for step in range(steps):
            if preemption.requested():
                raise preemption.Preempted
            local.learner.step(local.episodes, local.seed, step, local.lr_factor)

    def personalise(self, local: LocalRound, trained: Weights, steps: int) -> Weights:
        """Returns the client's personal model, given the weights that it has just trained for `steps` steps.

        Of the tensors that it leaves out, private ones are kept as trained, and for the others the newest global ones
        serve.
        """
        return trained

    def shared(self, weights: Weights) -> Weights:
        """Returns those of the weights that clients upload and the server aggregates."""
        withheld = self.frozen.union(self.private)
        return {name: tensor for name, tensor in weights.items() if name not in withheld}

    def aggregate(self, global_weights: Weights, messages: Iterable[server.Message]) -> Weights:
        """Returns the next shared global weights, by FedAvg or by the plug-in that `federated.aggregator` names."""
        if self.config.aggregator not in AGGREGATORS:
            return server.aggregate(global_weights, messages, self.config.server_lr)
        received = list(messages)
        if not received:
            return global_weights
        return AGGREGATORS[self.config.aggregator](global_weights, received)

    def snapshot(self, policy: Trainable) -> Weights:
        """Returns copies of the network's weights, apart from the frozen ones."""
        return cloned({name: tensor for name, tensor in policy.state_dict().items() if name not in self.frozen})

    def groups_with_role(self, *roles: str) -> dict[str, list[str]]:
        """Returns the names of the trainable tensors in each parameter group that has one of these federated roles."""
        groups = {}
        for group, names in self._groups.items():
            trainable = [name for name in names if name not in self.frozen]
            if trainable and self._roles.get(group, "selectable") in roles:
                groups[group] = trainable
        return groups

    def acts_on_private_tensors(self) -> bool:
        """Returns whether any private tensor, which the global model never learns, is more than a critic's."""
        groups = self.groups_with_role("shared", "fused", "selectable")
        return any(name in self.private for names in groups.values() for name in names)

    def head(self) -> list[str]:
        """Returns the names of the trainable tensors in the groups of `federated.head`, or in the policy's own head."""
        trainable = self.groups_with_role("shared", "fused", "selectable", "local")
        groups = self.config.head or [group for group in _HEAD_GROUPS if group in trainable]
        if not groups or not set(groups) <= set(trainable):
            raise UserError(f"federated.head must list some of this policy's parameter groups: {', '.join(trainable)}.")
        return [name for group, names in trainable.items() if group in groups for name in names]


class FedAvgFineTune(Strategy):
    """FedAvg, after whose last round every client fine-tunes the global model for its own house."""

    fine_tunes = True


class FedPer(Strategy):
    """FedPer (Arivazhagan et al., 2019): clients average the base of the network, and each keeps a head of its own."""

    def __init__(self, config: FederatedConfig, policy: Trainable) -> None:
        super().__init__(config, policy)
        # A critic is an output layer too.
        critic = [name for names in self.groups_with_role("local").values() for name in names]
        self.private = frozenset([*self.head(), *critic])

    def personalise(self, local: LocalRound, trained: Weights, steps: int) -> Weights:
        """Adds nothing to the private head, which therefore serves on the newest global base."""
        return {}


class LocalOnly(Strategy):
    """Local training with no federation: every client continues its own model and sends nothing."""

    def __init__(self, config: FederatedConfig, policy: Trainable) -> None:
        super().__init__(config, policy)
        self.private = frozenset(policy.state_dict())
        # Every client trains in every round, for the epochs that it could expect in a federation.
        self.participation = 1.0
        self.local_epochs = config.local_epochs * config.participation


def _parameter_names_by_group(policy: Trainable) -> dict[str, list[str]]:
    """Returns the names in each of the policy's parameter groups. Refuses groups and roles that do not fit it."""
    name_of = {parameter: name for name, parameter in policy.named_parameters()}
    groups = {group: [name_of[p] for p in parameters] for group, parameters in policy.parameter_groups().items()}
    if sorted(name for names in groups.values() for name in names) != sorted(name_of.values()):
        raise UserError("The policy's parameter_groups must hold each of its parameters exactly once.")
    unknown = set(policy.federated_roles()) - set(groups)
    if unknown:
        raise UserError(f"The policy's federated_roles names {min(unknown)}, which is not one of its parameter_groups.")
    return groups
