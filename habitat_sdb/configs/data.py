"""The settings that say where the data lies and which episodes are used."""

from dataclasses import dataclass, field

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.datasets import DATASETS, REGISTERED, WITH_OBJECTS, layout_of
from habitat_sdb.configs.section import Section, within


@dataclass
class DataConfig(Section):
    """The data folders, and the locations that lie somewhere else."""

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
class TrainingSet(Section):
    """Further episodes to train on. Where a setting is null, the run's own applies."""

    prefix = "benchmark.mix.NAME."

    split: str | None = ""  # a split's name or a file; null leaves the set out
    # Its iterations for each one on the training split. Null is in proportion to the sizes of the two.
    ratio: float | None = within(None, 0.01, 1000)
    dataset: str | None = None
    houses: str | None = None
    source: str | None = None

    def __post_init__(self) -> None:
        """A set does not know its name, so its benchmark calls `check`."""

    def check(self, key: str) -> None:
        """Refuses a missing split, or a value out of range, under the set's own key."""
        if self.split == "":
            raise UserError(f"{key} needs episodes. Add {key}.split= with a split's name or a file.")
        try:
            super().__post_init__()
        except UserError as error:
            raise UserError(str(error).replace(self.prefix, f"{key}.")) from error


@dataclass
class BenchmarkConfig(Section):
    """The benchmark, and which of its episodes train and validate."""

    prefix = "benchmark."
    evaluation_keys = ("name", "shuffle_instructions", "languages")

    name: str = "r2r"
    train_split: str = "train"
    validation_splits: list[str] = field(default_factory=lambda: ["val_seen", "val_unseen"])
    augmented: str | None = None
    mix: dict[str, TrainingSet] = field(default_factory=dict)
    languages: list[str] = field(default_factory=list)
    shuffle_instructions: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_dataset("benchmark.name", self.name)
        if not set(self.languages) <= {"en", "hi", "te", "en-IN", "en-US", "hi-IN", "te-IN"}:
            self.refuse("languages", "drawn from en, hi and te, or en-IN, en-US, hi-IN and te-IN")
        for name, training_set in self.mix.items():
            training_set.check(f"benchmark.mix.{name}")
            dataset = training_set.dataset or self.name
            check_dataset(f"benchmark.mix.{name}.dataset", dataset)
            layouts = {layout_of(dataset), layout_of(self.name)}
            if len(layouts) > 1 and not layouts.isdisjoint(WITH_OBJECTS):
                raise UserError(
                    f"benchmark.mix.{name}.dataset={dataset} cannot be mixed with {self.name}: their objects differ."
                )

    @property
    def training_sets(self) -> dict[str, TrainingSet]:
        """All that a run trains on, by the setting that names it. The training split comes first."""
        sets = {"benchmark.train_split": TrainingSet(self.train_split, ratio=1)}
        sets["benchmark.augmented"] = TrainingSet(self.augmented, ratio=1)
        sets |= {f"benchmark.mix.{name}": training_set for name, training_set in sorted(self.mix.items())}
        return {key: training_set for key, training_set in sets.items() if training_set.split}


def check_dataset(setting: str, name: str) -> None:
    """Refuses a benchmark that is neither built in nor registered."""
    known = (*DATASETS, *REGISTERED)
    if name not in known:
        raise UserError(
            f"{setting} must be one of {', '.join(known)}, not {name!r}. "
            "For a benchmark of your own, name the module that registers it among the plugins."
        )
