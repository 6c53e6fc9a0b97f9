"""FedProx and Ditto, which both hold a model near the global one by a proximal term."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from habitat_sdb.runs.checkpoint import load_optimiser, optimiser_tensors
from habitat_sdb.runs.clients import Weights, cloned
from habitat_sdb.trainers.federated.strategy import LocalRound, Strategy


class FedProx(Strategy):
    """FedProx (Li et al., 2020): FedAvg whose clients minimise `loss + mu / 2 * |w - global|^2`."""

    def train(self, local: LocalRound, steps: int) -> None:
        """Takes FedAvg's steps with the proximal term."""
        with proximal_term(local, self.config.prox_mu):
            super().train(local, steps)


class Ditto(Strategy):
    """Ditto (Li et al., 2021): FedAvg, beside which each client trains a personal model v that it never sends.

    v minimises `loss + lambda / 2 * |v - global|^2`, where the global model is the one that the round began with.
    """

    keeps_personal_model = True

    def personalise(self, local: LocalRound, trained: Weights, steps: int) -> Weights:
        """Continues the personal model on the same batches, with an optimiser state of its own."""
        optimiser = local.learner.optimiser
        local.policy.load_state_dict(local.global_weights | local.state.weights)
        load_optimiser(optimiser, local.policy, local.state.extra)
        with proximal_term(local, self.config.ditto_lambda):
            self.train(local, steps)
        local.state = local.state._replace(extra=cloned(optimiser_tensors(optimiser, local.policy)))
        local.report["iterations"] += steps
        return self.snapshot(local.policy)


@contextmanager
def proximal_term(local: LocalRound, strength: float) -> Iterator[None]:
    """Adds `strength * (weights - global)` to the loss's clipped gradient at every optimiser step within the block."""
    parameters = dict(local.policy.named_parameters())

    @torch.no_grad()
    def add_gradient(*_: object) -> None:
        for name, parameter in parameters.items():
            if parameter.grad is not None:
                parameter.grad.add_(parameter - local.global_weights[name], alpha=strength)

    with local.learner.optimiser.register_step_pre_hook(add_gradient):
        yield
