"""pFedNavi, personalised federated learning for navigation. Equation numbers are the paper's.

Stage 1 selects the layers to personalise, and stage 2 fuses their global and personal weights. Both are below.
Stage 3 is FedAvg's: the client trains the whole model and uploads all but its critic, and the server averages.
"""

from habitat_sdb.configs.federated import FederatedConfig
from habitat_sdb.policies.base import Trainable
from habitat_sdb.policies.layers.dropout import dropout_off
from habitat_sdb.runs.clients import Weights
from habitat_sdb.trainers.federated.personalise import fit_alpha, fit_fusion
from habitat_sdb.trainers.federated.strategy import LocalRound, Strategy


class PFedNavi(Strategy):
    """Starts each local round from the global model, with selected layers fused with the client's personal ones."""

    keeps_personal_model = True

    def __init__(self, config: FederatedConfig, policy: Trainable) -> None:
        super().__init__(config, policy)
        # A layer is a parameter group. In EnvDrop these are the decoder's parts, the projection and the critic.
        self.selectable = self.groups_with_role("selectable")
        self.always_fused = self.groups_with_role("fused")
        self.private = frozenset(name for names in self.groups_with_role("local").values() for name in names)

    def initialise(self, local: LocalRound) -> None:
        """Loads the personalised model of Eqs. 1-4, which local training starts from."""
        # Eqs. 3-4 hold wherever fusion does not write: layers are global, and the critic is the client's own.
        super().initialise(local)
        # In its first round a client has no personal model to fuse with.
        if not local.state.weights or not (self.selectable or self.always_fused):
            return
        device = local.learner.env.graphs.device
        personal = {name: tensor.to(device) for name, tensor in local.state.weights.items()}
        local.policy.train()
        with dropout_off(local.policy):
            with local.stopwatch.section("alpha"):
                selected = self.select_layers(local, personal)
            with local.stopwatch.section("fusion"):
                self.fuse_layers(local, personal, self.always_fused | selected)

    def select_layers(self, local: LocalRound, personal: Weights) -> dict[str, list[str]]:
        """Stage 1 fits each layer's alpha, and returns the layers whose alpha reaches the threshold (Eq. 1)."""
        parameters = dict(local.policy.named_parameters())
        alpha = fit_alpha(
            parameters, self.selectable, local.global_weights, personal, local.imitation_loss, self.config
        )
        local.report["alpha"] = alpha
        return {layer: names for layer, names in self.selectable.items() if alpha[layer] >= self.config.alpha_threshold}

    def fuse_layers(self, local: LocalRound, personal: Weights, layers: dict[str, list[str]]) -> None:
        """Stage 2 fits W for these layers and leaves their fusion (Eq. 2) in the network. The client keeps W."""
        fusion, steps = fit_fusion(
            parameters=dict(local.policy.named_parameters()),
            names=[name for names in layers.values() for name in names],
            global_weights=local.global_weights,
            personal=personal,
            previous_fusion=local.state.fusion,
            batch_loss=local.imitation_loss,
            config=self.config,
            # W is fitted to convergence in the client's second round, and takes `w_steps` in later ones.
            to_convergence=local.state.participations == 1,
        )
        local.state = local.state._replace(fusion=local.state.fusion | fusion)
        local.report["fusion_steps"] = steps
        local.report["fused"] = list(layers)


class PFedNaviAllLayers(PFedNavi):
    """The ablation of the paper's Table II that has no layer selection: every layer but the critic is fused."""

    def __init__(self, config: FederatedConfig, policy: Trainable) -> None:
        super().__init__(config, policy)
        self.selectable = {}
        self.always_fused = self.groups_with_role("shared", "fused", "selectable")
