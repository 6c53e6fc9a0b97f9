"""A split's episodes, from whichever benchmark."""

import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from habitat_sdb.common.errors import UserError, name_a_few
from habitat_sdb.common.files import read_records
from habitat_sdb.configs.data import BenchmarkConfig
from habitat_sdb.configs.datasets import REGISTERED, layout_of
from habitat_sdb.data.benchmarks.files import is_habitats, is_large, is_sampled, iter_records
from habitat_sdb.data.benchmarks.r2r import PathRecord
from habitat_sdb.data.benchmarks.records import Record
from habitat_sdb.data.episode_table import cached_table
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.folder import DataFolder

_GENERATED = "Generated instructions: these scores are not those of instructions that people wrote"
_ON_THE_GRAPH = "VLN-CE's episodes put back on the graph: these scores are not those of continuous environments"


def read_split_records(data: DataFolder, dataset: str, split: str) -> Iterable[Record]:
    """Returns a split's records, without checking them against their houses."""
    return iter_records(data, dataset, data.annotations(dataset, split), training=True)


def read_episodes(
    data: DataFolder, dataset: str, split: str, languages: Sequence[str] = (), house: str | None = None
) -> list[Episode]:
    """Returns a split's episodes, fit to be scored. With `house`, it returns only those in that house."""
    file = data.annotations(dataset, split)
    episodes = list(_without_repeats(_iter_episodes(data, dataset, file, languages, house, training=False), file))
    # Training draws each goal from the boxes, so it can use a release that they do not quite fit.
    misfit = split != "train" and box_misfit(data, dataset, split, episodes)
    if misfit:
        raise UserError(f"{misfit}. Use boxes and annotations of the same release.")
    return episodes


def load_split(data: DataFolder, benchmark: BenchmarkConfig, split: str, house: str | None = None) -> list[Episode]:
    """Returns a split's episodes as the benchmark's settings choose them. An added house has splits of its own."""
    if house and data.added(house):
        split = f"{house}_train" if split == benchmark.train_split else f"{house}_val"
    episodes = read_episodes(data, benchmark.name, split, benchmark.languages, house)
    return _with_shuffled_instructions(episodes) if benchmark.shuffle_instructions else episodes


def load_training_split(
    data: DataFolder, benchmark: BenchmarkConfig, split: str, house: str | None = None
) -> Sequence[Episode]:
    """Returns episodes to train on, whose ids may repeat. Those of a large file are packed, and cached on disk."""
    if house and data.added(house):
        return load_split(data, benchmark, split, house)
    file = data.annotations(benchmark.name, split)
    episodes = _iter_episodes(data, benchmark.name, file, benchmark.languages, house, training=True)
    if benchmark.shuffle_instructions:
        return _with_shuffled_instructions(list(episodes))
    layout = layout_of(benchmark.name)
    # The cache would not notice a change in a plug-in's reader or in REVERIE's boxes.
    cacheable = benchmark.name not in REGISTERED and layout != "reverie"
    if cacheable and is_large(file) and not house:
        return cached_table(file, (layout, benchmark.languages), episodes, data)
    return list(episodes)


def split_caveats(data: DataFolder, dataset: str, split: str) -> list[str]:
    """Returns what a reader must know of a split so as not to take its scores for another benchmark's."""
    file = data.annotations(dataset, split)
    if is_sampled(file):
        records = read_records(file, PathRecord)
        generated = sum(bool(record.generated) for record in records)
        if 0 < generated < len(records):
            return [f"Generated instructions on {generated:,} of {len(records):,} paths, and typed ones on the rest"]
        return [_GENERATED] if generated else []
    return [_ON_THE_GRAPH] if dataset not in REGISTERED and is_habitats(file) else []


def box_misfit(data: DataFolder, dataset: str, split: str, episodes: Sequence[Episode]) -> str | None:
    """Returns a sentence if REVERIE's boxes do not show some objects where their paths end, so that those must fail."""
    unseen = [e.instr_id for e in episodes if e.target and e.path[-1] not in e.target.viewpoints]
    if layout_of(dataset) != "reverie" or not unseen:
        return None
    return (
        f"The boxes in {data.box_file('reverie')} do not fit the annotations in {data.annotations(dataset, split)}: "
        f"they do not show the object at the goal of {name_a_few(unseen)}"
    )


def _iter_episodes(
    data: DataFolder, dataset: str, file: Path, languages: Sequence[str], house: str | None, training: bool
) -> Iterator[Episode]:
    records = 0
    goalless = 0
    found = False
    for record in iter_records(data, dataset, file, training):
        records += 1
        if len(record.path) == 1:
            goalless += 1
        if house in (None, record.scan) and record.is_in(languages):
            found = True
            try:
                yield from record.episodes(data)
            except ValueError as error:
                path_id = getattr(record, "path_id", None)
                which = f"record {records}" if path_id is None else f"path {path_id}"
                raise UserError(f"{file}: {which} {error}.") from error
    # A generated REVERIE instruction may start where its object is seen.
    if 0 < goalless < records and not is_habitats(file) and not (training and layout_of(dataset) == "reverie"):
        raise UserError(
            f"{file} has no goal in {goalless:,} of {records:,} records. Keep test records in their own file."
        )
    if not found:
        wanted = ", ".join(filter(None, [house, *languages]))
        raise UserError(f"{file} holds no episodes in {wanted}." if wanted else f"{file} holds no episodes.")


def _without_repeats(episodes: Iterable[Episode], file: Path) -> Iterable[Episode]:
    """Returns each episode once, and refuses two different ones with one id."""
    by_id: dict[str, Episode] = {}
    clashing = [episode.instr_id for episode in episodes if by_id.setdefault(episode.instr_id, episode) != episode]
    if clashing:
        raise UserError(
            f"{file} repeats the episodes {name_a_few(dict.fromkeys(clashing))}. Give each path its own path_id."
        )
    return by_id.values()


def _with_shuffled_instructions(episodes: Sequence[Episode]) -> list[Episode]:
    texts = random.Random(0).sample([episode.instruction for episode in episodes], len(episodes))
    return [msgspec.structs.replace(e, instruction=text) for e, text in zip(episodes, texts, strict=True)]
