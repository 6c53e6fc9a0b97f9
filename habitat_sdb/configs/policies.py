"""The settings and hooks that every policy has, and the registry of policies."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING
from typing_extensions import Self

from habitat_sdb.configs.section import Section, within
from habitat_sdb.configs.trainers import TRAINERS, Reference, Trainer

if TYPE_CHECKING:
    from habitat_sdb.configs.schema import Config


@dataclass
class PolicyConfig(Section):
    """A policy's settings. Through its methods a policy takes part in what happens before its network is built."""

    prefix = "policy."
    evaluation_keys: ClassVar[tuple[str, ...]] = ("max_steps",)
    folder_keys: ClassVar[tuple[str, ...]] = ("tokenizer",)
    trainers: ClassVar[Mapping[str, Trainer]] = TRAINERS
    # The `CheckpointAdapter` that opens the files which the policy's reference implementation saves.
    checkpoint_adapter: ClassVar[Reference | None] = None
    keeps_end_token: ClassVar[bool] = False  # whether an instruction that is cut short keeps its end token

    name: str = MISSING
    tokenizer: str = "google-bert/bert-base-uncased"
    max_tokens: int = within(200, 2, 512)
    max_steps: int = within(15, 1, 99)
    max_objects: int = within(20, 1)
    object_width: int = within(0, 0)

    @property
    def wants_pixels(self) -> bool:
        """Whether observations hold the 36 views as pixels, in place of features."""
        return False

    @property
    def reads_patch_tokens(self) -> bool:
        """Whether a policy that wants pixels can take its vision model's stored tokens in their place."""
        return False

    @property
    def pretrained_models(self) -> list[str]:
        """The models that the policy downloads when it is built or loads its first weights."""
        return []

    def validate(self, config: "Config") -> None:
        """Raises UserError if the policy cannot work with the run's other settings."""

    def paper_switches(self, config: "Config") -> list[str]:
        """Returns the names in PaperConfig that `protocol=paper` switches on for this policy."""
        return []

    def with_files_read(self) -> Self:
        """Returns the settings with the content of any file that a run should store in place of its path."""
        return self

    def with_objects(self, width: int, named: bool) -> Self:
        """Returns the settings for objects whose features have this width (0 for none), and which may have names."""
        return self.with_changes({"object_width": width})

    def for_network(self, config: "Config") -> Self:
        """Returns the settings that the network is built from."""
        return self

    def for_split(self, config: "Config", split: str) -> Self:
        """Returns the settings under which a split is evaluated."""
        return self

    def following_release(self, released: Mapping[str, Any]) -> Self:
        """Returns the settings for a run that starts from a released checkpoint, given that one's `policy` section."""
        return self


POLICY_SCHEMAS: dict[str, type[PolicyConfig]] = {}
POLICY_FACTORIES: dict[str, Reference] = {}


def register_policy(schema: type[PolicyConfig], factory: Reference) -> None:
    """Makes `policy=NAME` available, NAME being the default of the schema's `name`.

    `factory` is called with the policy's settings, the vocabulary's size and the width of a view's features.
    """
    POLICY_SCHEMAS[schema.name] = schema
    POLICY_FACTORIES[schema.name] = factory
    ConfigStore.instance().store(group="policy", name=schema.name, node=schema)


def trainer_names() -> list[str]:
    """Returns every value that `trainer` takes under any registered policy."""
    return list({name: None for schema in POLICY_SCHEMAS.values() for name in schema.trainers})
