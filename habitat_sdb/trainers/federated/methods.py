"""The strategy of a method with its default settings, for the benchmarks."""

from habitat_sdb.configs.federated import FederatedConfig
from habitat_sdb.policies.base import Trainable
from habitat_sdb.trainers.federated.factory import STRATEGIES
from habitat_sdb.trainers.federated.strategy import Strategy


def plan_for(method: str, policy: Trainable) -> Strategy:
    """Returns the method's strategy for this policy."""
    return STRATEGIES[method](FederatedConfig(), policy)
