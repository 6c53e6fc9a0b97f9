"""The whole tree of settings. docs/configuration.md explains them.

Each section's types, defaults and ranges are in the files beside this one, and a policy's are in its own folder.
"""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from omegaconf import MISSING

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.plugins import CUES
from habitat_sdb.configs.data import BenchmarkConfig, DataConfig
from habitat_sdb.configs.datasets import WITH_OBJECTS, is_demo, layout_of
from habitat_sdb.configs.federated import FederatedConfig, PrivacyConfig
from habitat_sdb.configs.policies import POLICY_SCHEMAS, PolicyConfig, trainer_names
from habitat_sdb.configs.section import Section, one_of, within
from habitat_sdb.configs.trainers import Trainer
from habitat_sdb.configs.training import (
    BackTranslationConfig,
    PretrainConfig,
    ReasoningConfig,
    SpeakerConfig,
    TrainConfig,
)
from habitat_sdb.configs.vision import VisionConfig


@dataclass
class SdbConfig(Section):
    prefix = "sdb."
    evaluation_keys = ("rho", "execution", "confident")

    hypotheses: int = within(3, 0, 64)
    form: str = one_of("paper", "late")
    lr: float | None = within(None, 0)
    rank: int = within(32, 1)
    heads: int | None = within(None, 1)
    feedforward_ratio: int = within(4, 1)
    expansion: str = one_of("shift", "noise")
    noise_std: float = within(0.1, 0)
    shift_base: str = one_of("normalised", "raw")
    selection: str = one_of("stable", "random")
    cues: list[str] = field(default_factory=lambda: ["alignment", "confidence", "stability"])
    confidence_grad: bool = False
    execution: str = one_of("hard", "soft")
    rho: float = within(0.5, 0, 1)
    confident: float | None = within(None, 0, 1)
    regularise: bool = True
    agreement_weight: float = within(0.01, 0)
    smoothness_weight: float = within(0.01, 0)
    diversity_weight: float = within(0.5, 0)
    loss_scale_lr: float = within(1e-5, 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        CUES.check("sdb.cues", self.cues)
        if self.form == "late" and self.hypotheses == 1:
            self.refuse("hypotheses", "2 or more with sdb.form=late, or 0 for no SDB")

    def unread_settings(self) -> dict[str, str]:
        """Returns the keys that this form of SDB does not read, each with what it needs."""
        read = ("hypotheses", "form", "lr", "rank", "cues") if self.form == "late" else vars(self)
        return {self.prefix + name: "sdb.form=paper" for name in vars(self) if name not in read}


@dataclass
class EvalConfig(Section):
    prefix = "eval."
    machine_keys = ("batch_size",)

    batch_size: int = within(64, 1)
    episodes: int | None = within(None, 1)
    other_pictures: bool = False
    thoughts: bool = False
    boilerplate: list[str] = field(default_factory=lambda: ["Thought:"])


@dataclass
class PaperConfig(Section):
    """The faults of the reference code that a run restores. They follow from `protocol`, the policy and the method."""

    prefix = "paper."
    spl_by_described_path: bool = False  # SPL divides by the described path's length.
    count_turns: bool = False  # nDTW charges for every turn on the spot.
    soon_as_published: bool = False  # SOON's OSR mixes two goals, and an outline may not cross north.
    shortest_route_teacher: bool = False  # The teacher ignores the described path.
    pool_over_padding: bool = False  # The instruction's summary includes the batch's padding.
    mask_visited_on_test: bool = False  # Visited viewpoints are masked, but only on test splits.
    shared_optimiser: bool = False  # One optimiser state passes through all clients.


class MetricOptions(NamedTuple):
    """The switches of PaperConfig that the scorer reads."""

    spl_by_described_path: bool = False
    count_turns: bool = False
    soon_as_published: bool = False


@dataclass
class Config(Section):
    machine_keys = ("data", "device", "compile", "plugins")
    evaluation_keys = ("seed", "protocol", "paper", "eval", "habitat")

    seed: int = within(0, 0, 2**31 - 1)
    device: str = "auto"
    compile: bool | None = None
    protocol: str = one_of("corrected", "paper")
    trainer: str = "central"
    plugins: list[str] = field(default_factory=list)
    data: DataConfig = field(default_factory=DataConfig)
    benchmark: BenchmarkConfig = field(default_factory=BenchmarkConfig)
    vision: VisionConfig = field(default_factory=VisionConfig)
    policy: PolicyConfig = MISSING
    sdb: SdbConfig = field(default_factory=SdbConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    federated: FederatedConfig = field(default_factory=FederatedConfig)
    pretrain: PretrainConfig = field(default_factory=PretrainConfig)
    privacy: PrivacyConfig = field(default_factory=PrivacyConfig)
    reasoning: ReasoningConfig = field(default_factory=ReasoningConfig)
    speaker: SpeakerConfig = field(default_factory=SpeakerConfig)
    back_translation: BackTranslationConfig = field(default_factory=BackTranslationConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    paper: PaperConfig = field(default_factory=PaperConfig)
    # Merged over habitat-lab's own `habitat` node wherever stock environments are built.
    habitat: dict[str, Any] = field(default_factory=dict)
    # Filled in by training: a digest of each split's episodes and pictures, and of the weights that it starts from.
    inputs: dict[str, str] = field(default_factory=dict)
    # Filled in by `adapt`: the houses that the weights were fine-tuned in.
    adapted_to: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            self.refuse("device", "auto, cpu, cuda or cuda:N")
        self._check_trainer()
        if self.back_translation.speaker and self.trainer != "central":
            raise UserError("back_translation.speaker works only with trainer=central.")
        if self.vision.tune and (self.back_translation.speaker or not self.trainer_entry.navigates):
            raise UserError("A speaker needs a frozen encoder. Set vision.tune=0.")
        if self.is_federated and not self.train.teacher_weight:
            raise UserError("train.teacher_weight must be above 0 in a federation, whose log follows that loss.")
        derived = {"seed", "dataset", "simulator"} & set(self.habitat)
        if isinstance(self.habitat.get("simulator"), dict) and set(self.habitat["simulator"]) == {"agents"}:
            derived.remove("simulator")  # Habitat's cameras are set there.
        if derived:
            raise UserError(f"habitat.{min(derived)} follows from seed, benchmark, data and vision. Set those.")
        if self.vision.houses != "added" and is_demo(self.benchmark.name) != (self.vision.houses == "demo"):
            raise UserError("benchmark.name=demo and vision.houses=demo only work together.")
        if len(self.benchmark.training_sets) > 1 and self.is_federated:
            raise UserError("benchmark.augmented and benchmark.mix do not work with trainer=federated.")
        if self.vision.patch_tokens and not self.policy.reads_patch_tokens:
            raise UserError(f"{self.vision.source} holds a vision model's tokens, which this policy cannot read.")
        stored_features = self.vision.stored and not self.vision.patch_tokens
        if self.policy.wants_pixels and (self.vision.tune or stored_features or self.back_translation.speaker):
            raise UserError(
                f"This policy={self.policy.name} encodes live pixels itself: no stored features, tune or speaker."
            )
        self.policy.validate(self)
        if self.privacy.mode != "none" and (not self.is_federated or self.federated.aggregator != "mean"):
            raise UserError("privacy.mode needs trainer=federated and federated.aggregator=mean.")
        if self.privacy.mode != "none" and self.protocol == "paper":
            raise UserError("protocol=paper passes one optimiser through all clients, which breaks privacy.mode.")
        layout = layout_of(self.benchmark.name)
        if layout not in WITH_OBJECTS and self.train.best_by.startswith("rgs"):
            raise UserError(f"train.best_by={self.train.best_by} needs a benchmark with objects.")
        if self.vision.objects == "reverie" and layout == "soon":
            raise UserError("SOON's objects come from a detector. Use vision.objects=soon, or its stored file.")

    def _check_trainer(self) -> None:
        if self.trainer in self.policy.trainers:
            return
        able = [name for name, schema in POLICY_SCHEMAS.items() if self.trainer in schema.trainers]
        if able:
            raise UserError(f"trainer={self.trainer} needs policy={' or '.join(able)}.")
        self.refuse("trainer", f"one of {', '.join(trainer_names())}")

    def with_derived_settings(self) -> "Config":
        """Returns the config with the settings that follow from the others filled in."""
        layout = layout_of(self.benchmark.name)
        switches = []
        if self.protocol == "paper":
            switches = ["soon_as_published", *self.policy.paper_switches(self)]
            if self.is_federated and self.federated.method != "alone":
                switches.append("shared_optimiser")
        return self.with_changes(
            {
                "vision.pixels": self.policy.wants_pixels,
                "vision.objects": self.vision.objects or (layout if layout in WITH_OBJECTS else None),
                "paper": PaperConfig(**dict.fromkeys(switches, True)),
            }
        )

    def keys_of(self, kind: str) -> list[str]:
        """Returns the dotted keys that all sections list under `kind`, such as "resume_keys"."""
        sections = [self, *(value for value in vars(self).values() if isinstance(value, Section))]
        return [section.prefix + name for section in sections for name in getattr(section, kind)]

    @property
    def trainer_entry(self) -> Trainer:
        return self.policy.trainers[self.trainer]

    @property
    def is_federated(self) -> bool:
        return self.trainer_entry.federated

    @property
    def runner(self) -> str:
        """The runner for evaluating and filming. Only stock environments heed the `habitat` settings."""
        return "habitat" if self.habitat else "batched"

    @property
    def metric_options(self) -> MetricOptions:
        return MetricOptions(*(getattr(self.paper, name) for name in MetricOptions._fields))
