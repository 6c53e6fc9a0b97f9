"""FedALA (Zhang et al., 2023): adaptive local aggregation of the global and the personal head."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from habitat_sdb.configs.federated import FederatedConfig
from habitat_sdb.policies.base import Trainable
from habitat_sdb.policies.layers.dropout import dropout_off
from habitat_sdb.trainers.federated.personalise import mix_into, starting_fusion, step_fusion
from habitat_sdb.trainers.federated.strategy import LocalRound, Strategy

_CONVERGENCE_WINDOW = 10


class FedALA(Strategy):
    """Starts each local round from the global base, and the head `personal + W * (global - personal)`."""

    keeps_personal_model = True

    def __init__(self, config: FederatedConfig, policy: Trainable) -> None:
        super().__init__(config, policy)
        self._head = self.head()

    def initialise(self, local: LocalRound) -> None:
        """Loads the global model and, if the client has trained before, blends its own head in."""
        super().initialise(local)
        if local.state.weights:
            local.policy.train()
            with dropout_off(local.policy), local.stopwatch.section("fusion"):
                self._blend_head(local)

    def _blend_head(self, local: LocalRound) -> None:
        """Fits W by gradient descent on a sample of the client's episodes, and leaves its blend in the network."""
        head = {name: local.policy.get_parameter(name) for name in self._head}
        personal = {name: local.state.weights[name].to(parameter.device) for name, parameter in head.items()}
        fusion = starting_fusion(head, local.state.fusion, 1.0)
        optimiser = torch.optim.SGD(fusion.values(), self.config.ala_lr)
        # The first batches of this round's shuffle are the random sample.
        batches = math.ceil(self.config.ala_sample * len(local.episodes) / local.learner.model.config.train.batch_size)
        # A client's first fit runs to convergence, and each later one makes one pass.
        max_passes = 1 if local.state.fusion else self.config.ala_max_passes
        last_losses: list[float] = []
        while len(last_losses) < max_passes and not has_settled(last_losses, self.config.ala_threshold):
            for batch in range(batches):
                mix_into(head, personal, local.global_weights, fusion)
                loss = local.imitation_loss(batch)
                step_fusion(loss, head, local.global_weights, personal, fusion, optimiser)
            last_losses.append(loss.item())
        mix_into(head, personal, local.global_weights, fusion)
        optimiser.zero_grad()
        local.state = local.state._replace(fusion=fusion)
        local.report["fusion_steps"] = len(last_losses) * batches


def has_settled(losses: Sequence[float], threshold: float) -> bool:
    """Returns whether there are over ten losses, and the last ten have a standard deviation below the threshold."""
    return len(losses) > _CONVERGENCE_WINDOW and bool(np.std(losses[-_CONVERGENCE_WINDOW:]) < threshold)
