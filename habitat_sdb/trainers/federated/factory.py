"""The strategy that each value of `federated.method` stands for."""

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.federated import STRATEGIES
from habitat_sdb.policies.model import Model
from habitat_sdb.trainers.federated.fedala import FedALA
from habitat_sdb.trainers.federated.pfednavi import PFedNavi, PFedNaviAllLayers
from habitat_sdb.trainers.federated.proximal import Ditto, FedProx
from habitat_sdb.trainers.federated.strategy import FedAvgFineTune, FedPer, LocalOnly, Strategy

BUILT_IN: dict[str, type[Strategy]] = {
    "pfednavi": PFedNavi,
    "pfednavi_all_layers": PFedNaviAllLayers,
    "fedvln": Strategy,
    "fedvln_finetune": FedAvgFineTune,
    "fedprox": FedProx,
    "fedper": FedPer,
    "ditto": Ditto,
    "fedala": FedALA,
    "alone": LocalOnly,
}


def build_strategy(model: Model) -> Strategy:
    """Returns the strategy that the model's config names, set up for the model's policy."""
    config = model.config.federated
    kind = BUILT_IN.get(config.method) or STRATEGIES[config.method]
    if not (isinstance(kind, type) and issubclass(kind, Strategy)):
        raise UserError(f"The plug-in {config.method} must be a subclass of habitat_sdb.Strategy.")
    strategy = kind(config, model.policy)
    # A misspelt name would leave the tensor that was meant among those that are sent.
    unknown = set(strategy.private) - set(model.policy.state_dict())
    if unknown:
        raise UserError(f"{config.method} keeps {min(unknown)} private, but the policy's state_dict has no such name.")
    return strategy
