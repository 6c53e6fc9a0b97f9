"""Training on several sets of episodes, each in its own houses and pictures, in a fixed ratio."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.data import TrainingSet
from habitat_sdb.configs.datasets import is_demo
from habitat_sdb.configs.schema import Config
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.folder import DataFolder, open_data

# Ratios are kept to a hundredth.
_TURNS_PER_UNIT = 100


class MixSchedule:
    """Says which set each iteration trains on. It repeats a cycle in which every set's turns are evenly spread."""

    def __init__(self, ratios: Sequence[float | None], sizes: Sequence[int]) -> None:
        """A ratio of None stands for the set's size divided by the first set's."""
        weights = [ratio or size / sizes[0] for ratio, size in zip(ratios, sizes, strict=False)]
        turns = [max(round(weight * _TURNS_PER_UNIT), 1) for weight in weights]
        divisor = math.gcd(*turns)
        self.turns = [count // divisor for count in turns]
        timed = [(turn / count, index, turn) for index, count in enumerate(self.turns) for turn in range(count)]
        self._cycle = [(index, turn) for _, index, turn in sorted(timed)]

    def at(self, step: int) -> tuple[int, int]:
        """Returns the set that an iteration trains on, and how many earlier iterations trained on that set."""
        cycles, place = divmod(step, len(self._cycle))
        index, turn = self._cycle[place]
        return index, cycles * self.turns[index] + turn


def data_of_set(training_set: TrainingSet, config: Config, data: DataFolder) -> DataFolder:
    """Returns the folders that hold a set's files. They are the run's, `data`, unless the set brings in the demo's."""
    dataset = training_set.dataset or ""
    brings_demo = is_demo(dataset) and not is_demo(config.benchmark.name)
    return open_data(config.data, dataset) if brings_demo else data


def vision_of_set(key: str, training_set: TrainingSet, vision: VisionConfig) -> VisionConfig:
    """Returns a set's pictures, given the run's resolved ones. The camera and the encoder are the run's."""
    houses = training_set.houses or vision.houses
    # Only Matterport3D has photographs, but one feature file may cover houses of any kind.
    source = training_set.source or (vision.source if vision.stored or houses == vision.houses else "mesh")
    if (houses, source) == (vision.houses, vision.source):
        return vision
    with naming_set(key):
        return vision.with_changes({"houses": houses, "source": source, "checksum": None})


def config_of_set(key: str, training_set: TrainingSet, config: Config) -> Config:
    """Returns the run's config with a set's benchmark and pictures in place of its own."""
    vision = vision_of_set(key, training_set, config.vision)
    with naming_set(key):
        return config.with_changes({"benchmark.name": training_set.dataset or config.benchmark.name, "vision": vision})


@contextmanager
def naming_set(key: str) -> Iterator[None]:
    """Has an error about a set of `benchmark.mix` name that set's settings in place of the run's."""
    try:
        yield
    except UserError as error:
        if not key.startswith("benchmark.mix."):
            raise
        message = re.sub(r"\bvision(\.(houses|source))\b", lambda match: key + match[1], str(error))
        raise UserError(message if key in message else f"{key}: {message}") from error
