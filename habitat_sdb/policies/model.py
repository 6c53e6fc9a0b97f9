"""Building the configured policy, with its tokenizer and, if asked for, SDB around it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from habitat_sdb.configs.loading import register_policy_schema
from habitat_sdb.configs.schema import Config, DuetConfig, PolicyConfig
from habitat_sdb.policies.base import Policy
from habitat_sdb.policies.duet.policy import Duet
from habitat_sdb.policies.sdb.policy import Sdb
from habitat_sdb.policies.text import TextReader

# Called with the policy's own config, the vocabulary's size and the width of a view's features.
PolicyFactory = Callable[[Any, int, int], Policy]

_factories: dict[str, PolicyFactory] = {}


def register_policy(schema: type[PolicyConfig], factory: PolicyFactory) -> None:
    """Makes `policy=NAME` available, NAME being the default of the schema's `name`."""
    register_policy_schema(schema)
    _factories[schema.name] = factory


register_policy(DuetConfig, Duet)


class Model(NamedTuple):
    config: Config
    reader: TextReader
    policy: Policy
    feature_width: int


def build_model(config: Config, feature_width: int, reader: TextReader | None = None) -> Model:
    reader = reader or TextReader.from_config(config.policy)
    policy = _factories[config.policy.name](config.policy, reader.vocabulary_size, feature_width)
    return Model(config, reader, Sdb(policy, config.sdb) if config.sdb.hypotheses else policy, feature_width)
