"""Building the configured policy, with its tokenizer and, if asked for, SDB around it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.loading import register_policy_schema
from habitat_sdb.configs.policies import DuetConfig, EnvDropConfig, GoatConfig, NavGptConfig, PolicyConfig
from habitat_sdb.configs.schema import Config
from habitat_sdb.policies.base import Policy
from habitat_sdb.policies.compiler import Compiler
from habitat_sdb.policies.duet.policy import Duet
from habitat_sdb.policies.duet.pretraining import Pretraining
from habitat_sdb.policies.envdrop.policy import EnvDrop
from habitat_sdb.policies.envdrop.speaker import Speaker
from habitat_sdb.policies.goat.policy import Goat
from habitat_sdb.policies.navgpt.policy import NavGpt
from habitat_sdb.policies.personal import PersonalModels
from habitat_sdb.policies.sdb.policy import Sdb
from habitat_sdb.policies.tokenizer import InstructionTokenizer
from habitat_sdb.policies.trainable_encoder import TrainableEncoder

# Called with the policy's own config, the vocabulary's size and the width of a view's features.
PolicyFactory = Callable[[Any, int, int], Policy]

_factories: dict[str, PolicyFactory] = {}


def register_policy(schema: type[PolicyConfig], factory: PolicyFactory) -> None:
    """Makes `policy=NAME` available, NAME being the default of the schema's `name`."""
    register_policy_schema(schema)
    _factories[schema.name] = factory


register_policy(DuetConfig, Duet)
register_policy(EnvDropConfig, EnvDrop)
register_policy(GoatConfig, Goat)
register_policy(NavGptConfig, NavGpt)


class Model(NamedTuple):
    config: Config
    tokenizer: InstructionTokenizer
    policy: Policy  # with trainer=speaker, a Speaker, which only trainers.speaker calls
    feature_width: int
    compiler: Compiler
    personal: PersonalModels | None = None

    def autocast(self, device: torch.device) -> torch.autocast:
        """The precision that training, evaluation and the Habitat agent all run the policy in."""
        precision = self.config.train.precision
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        halved = precision == "bf16" or (precision == "auto" and native)
        # The cache would hand a weight that was cast without gradients, as in SDB's trials, to a pass with them.
        cached = not (torch.is_grad_enabled() or self.compiler.enabled)
        return torch.autocast(device.type, torch.bfloat16, halved, cache_enabled=cached)

    def check_width(self, width: int) -> None:
        if width != self.feature_width:
            raise UserError(
                f"These pictures give {width} features a view, but the checkpoint was trained on {self.feature_width}. "
                "Use the run's own vision settings, or in Habitat its habitat.yaml."
            )

    def enter(self, scan: str) -> None:
        """Switches to the weights that serve in a house."""
        if self.personal:
            self.personal.enter(scan)


def build_model(config: Config, feature_width: int, tokenizer_json: str | None = None) -> Model:
    """`tokenizer_json` is a stored definition, to use in place of the one that the config names."""
    tokenizer = InstructionTokenizer(config.policy, tokenizer_json)
    if config.trainer == "speaker":
        speaker: Any = Speaker(config.speaker, tokenizer.vocabulary_size, feature_width)
        return Model(config, tokenizer, speaker, feature_width, Compiler())
    own = config.policy
    if config.protocol == "paper" and isinstance(own, EnvDropConfig):
        own = dataclasses.replace(own, max_over_padding=True)
    if config.trainer == "pretrain" and isinstance(own, GoatConfig):
        own = dataclasses.replace(own, adjust=False)
    policy = _factories[own.name](own, tokenizer.vocabulary_size, feature_width)
    policy.set_tokenizer(tokenizer)
    if config.trainer == "reasoning":
        cast(NavGpt, policy.requires_grad_(False)).language.learn()
        return Model(config, tokenizer, policy, feature_width, Compiler())
    if config.trainer == "pretrain":
        return Model(config, tokenizer, Pretraining(cast(Duet, policy), config.pretrain), feature_width, Compiler())
    if config.vision.tune:
        policy = TrainableEncoder(policy, config.vision)
    return Model(
        config, tokenizer, Sdb(policy, config.sdb) if config.sdb.hypotheses else policy, feature_width, Compiler()
    )
