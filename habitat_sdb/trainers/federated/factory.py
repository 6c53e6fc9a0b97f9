"""The strategy that each value of `federated.method` stands for."""

from habitat_sdb.policies.model import Model
from habitat_sdb.trainers.federated.pfednavi import PFedNavi, PFedNaviAllLayers
from habitat_sdb.trainers.federated.strategy import FedAvgFineTune, LocalOnly, Strategy

STRATEGIES: dict[str, type[Strategy]] = {
    "pfednavi": PFedNavi,
    "pfednavi_all_layers": PFedNaviAllLayers,
    "fedvln": Strategy,
    "fedvln_finetune": FedAvgFineTune,
    "alone": LocalOnly,
}


def build_strategy(model: Model) -> Strategy:
    """Returns the strategy that the model's config names, set up for the model's policy."""
    config = model.config.federated
    return STRATEGIES[config.method](config, model.policy)
