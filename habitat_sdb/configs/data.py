"""The settings that say where the data lies and which episodes are used."""

from dataclasses import dataclass, field

from habitat_sdb.configs.datasets import DATASETS
from habitat_sdb.configs.section import Section, one_of


@dataclass
class DataConfig(Section):
    prefix = "data."
    roots: list[str] = field(default_factory=list)
    connectivity: str | None = None
    annotations: str | None = None
    scenes: str | None = None
    skyboxes: str | None = None
    features: str | None = None
    labels: str | None = None
    boxes: str | None = None


@dataclass
class BenchmarkConfig(Section):
    prefix = "benchmark."
    evaluation_keys = ("shuffle_instructions", "languages")

    name: str = one_of(*DATASETS)
    train_split: str = "train"
    validation_splits: list[str] = field(default_factory=lambda: ["val_seen", "val_unseen"])
    augmented: str | None = None
    languages: list[str] = field(default_factory=list)
    shuffle_instructions: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not set(self.languages) <= {"en", "hi", "te", "en-IN", "en-US", "hi-IN", "te-IN"}:
            self.refuse("languages", "drawn from en, hi and te, or en-IN, en-US, hi-IN and te-IN")
