"""A split's episodes, from whichever benchmark."""

import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import msgspec

from habitat_sdb.common.errors import UserError, name_a_few
from habitat_sdb.common.files import read_records
from habitat_sdb.configs.data import BenchmarkConfig
from habitat_sdb.configs.datasets import layout_of
from habitat_sdb.data.benchmarks.r2r import PathRecord
from habitat_sdb.data.benchmarks.r2r_habitat import read_habitat_r2r
from habitat_sdb.data.benchmarks.records import Record
from habitat_sdb.data.benchmarks.reverie import ReverieRecord
from habitat_sdb.data.benchmarks.rxr import RxrRecord
from habitat_sdb.data.benchmarks.soon import SoonRecord
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.folder import DataFolder

_RECORDS: dict[str, type[Record]] = {"reverie": ReverieRecord, "soon": SoonRecord, "rxr": RxrRecord}


def _is_habitats(dataset: str, file: Path) -> bool:
    return dataset == "r2r" and (file.name.startswith("R2R_VLNCE") or file.name.partition(".")[0] == file.parent.name)


def read_split_records(data: DataFolder, dataset: str, split: str) -> Sequence[Record]:
    file = data.annotations(dataset, split)
    if _is_habitats(dataset, file):
        return read_habitat_r2r(file, data)
    return read_records(file, _RECORDS.get(layout_of(dataset), PathRecord))


def read_episodes(
    data: DataFolder, dataset: str, split: str, languages: Sequence[str] = (), house: str | None = None
) -> list[Episode]:
    file = data.annotations(dataset, split)
    episodes: list[Episode] = []
    records = read_split_records(data, dataset, split)
    if 0 < (bare := sum(len(record.path) == 1 for record in records)) < len(records) and not _is_habitats(
        dataset, file
    ):
        raise UserError(
            f"{file} has no goal in {bare:,} of {len(records):,} records. Keep test records in their own file."
        )
    for number, record in enumerate(records, 1):
        if house in (None, record.scan) and (not isinstance(record, RxrRecord) or record.is_in(list(languages))):
            try:
                episodes += record.episodes(data)
            except ValueError as error:
                path_id = getattr(record, "path_id", None)
                raise UserError(
                    f"{file}: {f'record {number}' if path_id is None else f'path {path_id}'} {error}."
                ) from error
    if not episodes:
        wanted = ", ".join(filter(None, [house, *languages]))
        raise UserError(f"{file} holds no episodes{' in ' * bool(wanted)}{wanted}.")
    if repeated := [key for key, count in Counter(e.instr_id for e in episodes).items() if count > 1]:
        raise UserError(f"{file} repeats the episodes {name_a_few(repeated)}. Give each path its own path_id.")
    return episodes


def load_split(data: DataFolder, benchmark: BenchmarkConfig, split: str, house: str | None = None) -> list[Episode]:
    episodes = read_episodes(data, benchmark.name, split, benchmark.languages, house)
    if not benchmark.shuffle_instructions:
        return episodes
    texts = random.Random(0).sample([episode.instruction for episode in episodes], len(episodes))
    return [msgspec.structs.replace(e, instruction=text) for e, text in zip(episodes, texts, strict=True)]
