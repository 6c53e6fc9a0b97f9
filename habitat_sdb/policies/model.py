"""Building the configured policy, with its tokenizer and, if asked for, SDB around it."""

from typing import NamedTuple

import torch

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.policies import POLICY_FACTORIES
from habitat_sdb.configs.schema import Config
from habitat_sdb.configs.trainers import resolve
from habitat_sdb.policies.base import Policy
from habitat_sdb.policies.runtime.compiler import Compiler
from habitat_sdb.policies.runtime.personal import PersonalModels
from habitat_sdb.policies.sdb.factory import with_sdb
from habitat_sdb.policies.tokenizer import InstructionTokenizer
from habitat_sdb.policies.trainable_encoder import TrainableEncoder


class Model(NamedTuple):
    """A network with all that is needed to run it: its settings, its tokenizer and its compiler."""

    config: Config
    tokenizer: InstructionTokenizer
    policy: Policy  # with trainer=speaker, a Speaker, which only its own task calls
    feature_width: int
    compiler: Compiler
    personal: PersonalModels | None = None

    def autocast(self, device: torch.device) -> torch.autocast:
        """Returns the precision context in which training, evaluation and the Habitat agent all run the policy."""
        precision = self.config.train.precision
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        in_bf16 = precision == "bf16" or (precision == "auto" and native)
        # The cache would hand a weight that was cast without gradients, as in SDB's trials, to a pass with them.
        cached = not (torch.is_grad_enabled() or self.compiler.enabled)
        return torch.autocast(device.type, torch.bfloat16, in_bf16, cache_enabled=cached)

    def check_width(self, width: int) -> None:
        """Raises UserError unless the policy was trained on view features of this width."""
        if width != self.feature_width:
            raise UserError(
                f"These pictures give {width} features a view, but the checkpoint was trained on {self.feature_width}. "
                "Use the run's own vision settings, or in Habitat its habitat.yaml."
            )

    def enter(self, scan: str) -> None:
        """Switches to the weights that serve in a house: a client's personal model, or else the global one."""
        if self.personal:
            self.personal.enter(scan)


def build_model(config: Config, feature_width: int, tokenizer_json: str | None = None) -> Model:
    """Builds the configured network with fresh weights. A stored `tokenizer_json` replaces the configured one."""
    tokenizer = InstructionTokenizer(config.policy, tokenizer_json)
    network = resolve(config.trainer_entry.network)(config, tokenizer, feature_width)
    return Model(config, tokenizer, network, feature_width, Compiler())


def build_policy(config: Config, tokenizer: InstructionTokenizer, feature_width: int) -> Policy:
    """Returns the configured policy with nothing around it."""
    factory = resolve(POLICY_FACTORIES[config.policy.name])
    policy = factory(config.policy.for_network(config), tokenizer.vocabulary_size, feature_width)
    policy.set_tokenizer(tokenizer)
    return policy


def navigation_network(config: Config, tokenizer: InstructionTokenizer, feature_width: int) -> Policy:
    """Returns the policy inside any trainable image encoder and SDB."""
    policy = build_policy(config, tokenizer, feature_width)
    if config.vision.tune:
        policy = TrainableEncoder(policy, config.vision)
    return with_sdb(policy, config.sdb)
