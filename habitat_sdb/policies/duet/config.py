"""DUET's settings, and those that it shares with every policy that has its graph map."""

from dataclasses import dataclass
from typing import ClassVar

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.policies import PolicyConfig, register_policy
from habitat_sdb.configs.schema import Config
from habitat_sdb.configs.section import one_of, within
from habitat_sdb.configs.trainers import TRAINERS, Trainer

PRETRAINING_NETWORK = "habitat_sdb.policies.duet.pretraining:pretraining_network"


@dataclass
class MapPolicyConfig(PolicyConfig):
    """The sizes of a policy that has DUET's graph map and global branch."""

    width: int = within(768, 1)
    heads: int = within(12, 1)
    feedforward_width: int = within(3072, 1)
    panorama_layers: int = within(2, 0)
    cross_layers: int = within(4, 1)
    dropout: float = within(0.1, 0, 0.99)
    init: str = one_of("paper", "content_first")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.heads:
            self.refuse("heads", f"a divisor of policy.width ({self.width})")

    @property
    def layer_sizes(self) -> tuple[int, int, int, float]:
        """The arguments of a transformer layer: its width, heads, feed-forward width and dropout."""
        return self.width, self.heads, self.feedforward_width, self.dropout

    def paper_switches(self, config: Config) -> list[str]:
        return ["spl_by_described_path"]


@dataclass
class DuetConfig(MapPolicyConfig):
    """The settings of `policy=duet`."""

    file_keys: ClassVar[tuple[str, ...]] = ("bert",)
    folder_keys = (*PolicyConfig.folder_keys, "bert")
    trainers = TRAINERS | {
        "pretrain": Trainer("habitat_sdb.policies.duet.training:PretrainingTask", PRETRAINING_NETWORK)
    }
    checkpoint_adapter = "habitat_sdb.policies.duet.checkpoint_adapter:DuetAdapter"

    name: str = "duet"
    bert: str | None = "google-bert/bert-base-uncased"
    text_layers: int = within(9, 0)
    fusion: str = one_of("dynamic", "avg", "global", "local")
    feature_dropout: float = within(0.4, 0, 0.99)

    @property
    def pretrained_models(self) -> list[str]:
        return [self.bert] if self.bert else []

    def validate(self, config: Config) -> None:
        if config.trainer == "pretrain" and (config.vision.tune or self.fusion not in ("dynamic", "avg")):
            raise UserError("trainer=pretrain needs policy=duet or goat with both branches, and vision.tune=0.")
        if config.trainer == "pretrain" and "cfp" in config.pretrain.tasks and not self.has_pooling_heads:
            raise UserError("The pretraining task cfp needs policy=goat.")

    @property
    def has_pooling_heads(self) -> bool:
        """Whether the network can pool an instruction and a path into vectors, which the cfp task contrasts."""
        return False


register_policy(DuetConfig, "habitat_sdb.policies.duet.policy:Duet")
