"""GOAT's settings."""

from dataclasses import dataclass

from typing_extensions import Self

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.policies import register_policy
from habitat_sdb.configs.schema import Config
from habitat_sdb.configs.section import one_of, within
from habitat_sdb.configs.trainers import TRAINERS, Trainer
from habitat_sdb.policies.duet.config import PRETRAINING_NETWORK, DuetConfig

_OBJECT_NAMES = 45


@dataclass
class GoatConfig(DuetConfig):
    """The settings of `policy=goat`."""

    file_keys = (*DuetConfig.file_keys, "image_dictionary", "text_dictionary", "front_dictionary")
    trainers = TRAINERS | {
        "central": Trainer("habitat_sdb.policies.goat.training:GoatNavigationTask"),
        "pretrain": Trainer("habitat_sdb.policies.goat.training:GoatPretrainingTask", PRETRAINING_NETWORK),
    }
    checkpoint_adapter = "habitat_sdb.policies.goat.checkpoint_adapter:GoatAdapter"

    name: str = "goat"
    tokenizer: str = "FacebookAI/roberta-base"
    bert: str | None = "FacebookAI/roberta-base"
    text_layers: int = within(6, 0)
    cross_layers: int = within(3, 1)
    fusion: str = one_of("dynamic", "avg")
    feature_dropout: float = within(0.5, 0, 0.99)
    object_names: int = within(0, 0)
    adjust: bool = True
    room_types: int = within(50, 1, 1024)
    clusters: int = within(24, 1, 1024)
    refresh_every: int = within(3000, 1)
    dictionary_episodes: int | None = within(None, 1)
    image_dictionary: str | None = None
    text_dictionary: str | None = None
    front_dictionary: str | None = None

    @property
    def has_pooling_heads(self) -> bool:
        """True, since GOAT has CFP's heads."""
        return True

    def validate(self, config: Config) -> None:
        super().validate(config)
        if self.adjust and config.vision.tune:
            raise UserError("GOAT's dictionaries need a frozen encoder. Set vision.tune=0 or policy.adjust=false.")

    def with_objects(self, width: int, named: bool) -> Self:
        return self.with_changes({"object_width": width, "object_names": _OBJECT_NAMES if named else 0})

    def for_network(self, config: Config) -> Self:
        """Switches the causal adjustments off for pretraining, which makes none."""
        return self.with_changes({"adjust": False}) if config.trainer == "pretrain" else self


register_policy(GoatConfig, "habitat_sdb.policies.goat.policy:Goat")
