"""Putting SDB around a policy, as the settings ask."""

from habitat_sdb.configs.schema import SdbConfig
from habitat_sdb.policies.base import Policy
from habitat_sdb.policies.sdb.adaptive import AdaptiveSdb
from habitat_sdb.policies.sdb.late import LateSdb
from habitat_sdb.policies.sdb.policy import Sdb


def with_sdb(backbone: Policy, config: SdbConfig) -> Policy:
    """Returns the backbone inside SDB, with adaptive K if that is asked for. With no hypotheses it stays bare."""
    if not config.hypotheses:
        return backbone
    if config.form == "late":
        return LateSdb(backbone, config)
    if config.confident is not None and config.hypotheses > 1:
        return AdaptiveSdb(backbone, config, config.confident)
    return Sdb(backbone, config)
