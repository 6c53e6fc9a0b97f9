"""Episodes: an instruction, a house, a start and the described path."""

import math
import random
from collections import Counter
from collections.abc import Sequence

import msgspec

from habitat_sdb.common.errors import UserError, name_a_few
from habitat_sdb.common.files import read_json
from habitat_sdb.configs.schema import BenchmarkConfig
from habitat_sdb.data.folder import DataFolder

MAX_INSTRUCTION_BYTES = 8192
MAX_PATH_VIEWPOINTS = 1000


class Episode(msgspec.Struct, frozen=True, gc=False):
    instr_id: str
    scan: str
    instruction: str
    heading: float
    path: tuple[int, ...]  # indices of the house's viewpoints; on a test split, the start alone


class PathRecord(msgspec.Struct, omit_defaults=True):
    """R2R's layout, with either a path's `instructions` or one `instruction` and its `instr_id`."""

    path_id: int | str
    scan: str
    path: list[str]
    heading: float
    instructions: list[str] = []
    instruction: str | None = None
    instr_id: str | None = None

    def texts(self) -> dict[str, str]:
        if self.instruction is not None and self.instr_id is not None:
            return {self.instr_id: self.instruction}
        return {f"{self.path_id}_{number}": text for number, text in enumerate(self.instructions)}


def read_episodes(data: DataFolder, dataset: str, split: str) -> list[Episode]:
    file = data.annotations(dataset, split)
    episodes = []
    for record in read_json(file, list[PathRecord]):
        try:
            path = _checked_path(record, data)
        except ValueError as error:
            raise UserError(f"{file}: path {record.path_id} {error}.") from error
        for instr_id, text in record.texts().items():
            words = " ".join(text.replace("\0", " ").split())
            episodes.append(Episode(instr_id, record.scan, words, record.heading, path))
    if not episodes:
        raise UserError(f"{file} holds no episodes.")
    if repeated := [key for key, count in Counter(e.instr_id for e in episodes).items() if count > 1]:
        raise UserError(f"{file} repeats the episodes {name_a_few(repeated)}. Give each path its own path_id.")
    return episodes


def _checked_path(record: PathRecord, data: DataFolder) -> tuple[int, ...]:
    if not 0 < len(record.path) <= MAX_PATH_VIEWPOINTS:
        raise ValueError(f"must have 1 to {MAX_PATH_VIEWPOINTS:,} viewpoints")
    if not math.isfinite(record.heading):
        raise ValueError("has no finite heading")
    if not (texts := record.texts().values()):
        raise ValueError("has no `instructions`")
    if any(len(text.encode()) > MAX_INSTRUCTION_BYTES for text in texts):
        raise ValueError(f"has an instruction longer than the limit of {MAX_INSTRUCTION_BYTES:,} bytes")
    return tuple(data.house(record.scan).walk(record.path))


def load_split(data: DataFolder, benchmark: BenchmarkConfig, split: str) -> list[Episode]:
    episodes = read_episodes(data, benchmark.name, split)
    if not benchmark.shuffle_instructions:
        return episodes
    texts = random.Random(0).sample([episode.instruction for episode in episodes], len(episodes))
    return [msgspec.structs.replace(e, instruction=text) for e, text in zip(episodes, texts, strict=True)]


def spread_sample(episodes: Sequence[Episode], count: int | None) -> list[Episode]:
    """At most `count` episodes, evenly spaced through the split."""
    count = min(count or len(episodes), len(episodes))
    return [episodes[index * len(episodes) // count] for index in range(count)]


def has_goals(episodes: Sequence[Episode]) -> bool:
    """Test splits hold their goals back."""
    return any(len(episode.path) > 1 for episode in episodes)
