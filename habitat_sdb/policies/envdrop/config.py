"""EnvDrop's settings."""

from dataclasses import dataclass

from typing_extensions import Self

from habitat_sdb.configs.policies import PolicyConfig, register_policy
from habitat_sdb.configs.schema import Config
from habitat_sdb.configs.section import within


@dataclass
class EnvDropConfig(PolicyConfig):
    """The settings of `policy=envdrop`."""

    evaluation_keys = (*PolicyConfig.evaluation_keys, "mask_visited")
    checkpoint_adapter = "habitat_sdb.policies.envdrop.checkpoint_adapter:EnvDropAdapter"
    keeps_end_token = True

    name: str = "envdrop"
    max_tokens: int = within(80, 2, 512)
    max_steps: int = within(36, 2, 1000)
    width: int = within(512, 2, multiple_of=2)
    word_width: int = within(256, 1)
    action_width: int = within(64, 1)
    angle_width: int = within(128, 4, multiple_of=4)
    dropout: float = within(0.5, 0, 0.99)
    feature_dropout: float = within(0.3, 0, 0.99)
    max_over_padding: bool = False
    mask_visited: bool = False

    def paper_switches(self, config: Config) -> list[str]:
        switches = ["pool_over_padding", "mask_visited_on_test"]
        if config.trainer_entry.navigates:
            switches.append("shortest_route_teacher")
        if config.benchmark.name == "r2r":
            switches.append("count_turns")
        return switches

    def for_network(self, config: Config) -> Self:
        return self.with_changes({"max_over_padding": True}) if config.paper.pool_over_padding else self

    def for_split(self, config: Config, split: str) -> Self:
        masks = config.paper.mask_visited_on_test and split.startswith("test")
        return self.with_changes({"mask_visited": True}) if masks else self


register_policy(EnvDropConfig, "habitat_sdb.policies.envdrop.policy:EnvDrop")
