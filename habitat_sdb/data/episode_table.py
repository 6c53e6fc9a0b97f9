"""Millions of episodes, packed as JSON text and decoded one at a time. Shapes: N episodes."""

from collections.abc import Iterable, Iterator, Sequence, Set
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, overload

import msgspec
import numpy as np

from habitat_sdb.common import disk_cache
from habitat_sdb.data.episodes import Episode, Target
from habitat_sdb.data.folder import DataFolder

# Raise this whenever a file's records would give other episodes, or the packed form changes.
_TABLE_VERSION = 1
_EPISODES_PER_BLOCK = 1 << 16

_encode = msgspec.json.Encoder(enc_hook=lambda number: number.item()).encode
_decode_row = msgspec.json.Decoder(tuple[str, str, str, float, tuple[int, ...], Target | None]).decode


class _Block(NamedTuple):
    rows: bytes  # each episode as a JSON array and then a comma
    ends: bytes  # where each row ends, as int64
    houses: bytes  # each episode's place among the table's scans, as int32


class _Route(msgspec.Struct, array_like=True, gc=False):
    """A row of which only the house and the path are decoded."""

    instr_id: msgspec.Raw
    scan: str
    instruction: msgspec.Raw
    heading: msgspec.Raw
    path: tuple[int, ...]


class _Index(NamedTuple):
    blocks: int
    # For each house in order of first mention, the place of the episode with its longest instruction.
    longest: dict[str, int]
    graphs: str  # a digest of those houses' graphs, whose viewpoints the paths index


class EpisodeTable(Sequence[Episode]):
    """A read-only sequence that takes little more memory than its instructions' text."""

    def __init__(self, blocks: list[_Block], longest: dict[str, int]) -> None:
        self._rows = [block.rows for block in blocks]
        self._ends = [np.frombuffer(block.ends, np.int64) for block in blocks]
        self._longest = longest
        self.house_N = np.concatenate([np.frombuffer(block.houses, np.int32) for block in blocks])
        self.scans = list(longest)

    def __len__(self) -> int:
        return len(self.house_N)

    @overload
    def __getitem__(self, index: int) -> Episode: ...

    @overload
    def __getitem__(self, index: slice) -> list[Episode]: ...

    def __getitem__(self, index: int | slice) -> Episode | list[Episode]:
        if isinstance(index, slice):
            return [self[place] for place in range(len(self))[index]]
        block, row = divmod(range(len(self))[index], _EPISODES_PER_BLOCK)
        ends = self._ends[block]
        start = ends[row - 1] if row else 0
        return Episode(*_decode_row(self._rows[block][start : ends[row] - 1]))

    def longest_by_house(self) -> list[Episode]:
        """Returns the episode with the longest instruction in each house."""
        return [self[place] for place in self._longest.values()]

    def along(self, paths: Set[tuple[str, tuple[int, ...]]]) -> Iterator[Episode]:
        """Yields the episodes that have one of these scans and paths. Blocks of other houses are not decoded."""
        wanted = np.isin(self.scans, list({scan for scan, _ in paths}))
        for block, rows in enumerate(self._rows):
            first = block * _EPISODES_PER_BLOCK
            if wanted[self.house_N[first : first + _EPISODES_PER_BLOCK]].any():
                routes = enumerate(msgspec.json.decode(b"[%b]" % rows[:-1], type=list[_Route]), first)
                yield from (self[place] for place, route in routes if (route.scan, route.path) in paths)

    def json_pieces(self) -> Iterator[bytes]:
        """Yields the pieces of a JSON list of all rows."""
        yield b"["
        yield from self._rows[:-1]
        yield self._rows[-1][:-1]
        yield b"]"


def representatives(episodes: Sequence[Episode]) -> Sequence[Episode]:
    """Returns episodes that have all the houses and the longest instruction of these, and are quick to go through."""
    return episodes.longest_by_house() if isinstance(episodes, EpisodeTable) else episodes


def along(episodes: Sequence[Episode], paths: Set[tuple[str, tuple[int, ...]]]) -> Iterator[Episode]:
    """Yields the episodes that have one of these scans and paths."""
    if isinstance(episodes, EpisodeTable):
        return episodes.along(paths)
    return (episode for episode in episodes if (episode.scan, episode.path) in paths)


def scans_of(episodes: Sequence[Episode]) -> list[str]:
    """Returns the ids of the episodes' houses, in order."""
    return sorted({episode.scan for episode in representatives(episodes)})


def house_numbers(episodes: Sequence[Episode]) -> np.ndarray:
    """Returns the place of each episode's house in `scans_of(episodes)`."""
    if isinstance(episodes, EpisodeTable):
        return np.unique(episodes.scans, return_inverse=True)[1][episodes.house_N]
    return np.unique([episode.scan for episode in episodes], return_inverse=True)[1]


def json_pieces(episodes: Sequence[Episode]) -> Iterable[bytes]:
    """Returns the pieces of a JSON list of the episodes, which are the same however those are held."""
    return episodes.json_pieces() if isinstance(episodes, EpisodeTable) else [_encode(list(map(_row, episodes)))]


def graphs_json(data: DataFolder, scans: Iterable[str]) -> bytes:
    """Returns all that the houses' graphs hold, as JSON."""
    houses = map(data.house, scans)
    return _encode([(house.viewpoints, house.position_N3.tolist(), house.joined_NN.tobytes()) for house in houses])


def cached_table(file: Path, settings: object, episodes: Iterable[Episode], data: DataFolder) -> EpisodeTable:
    """Returns a file's table from the disk cache. It goes through `episodes` only if the table is not there.

    `settings` holds whatever decides the episodes, apart from the file and the graphs.
    """
    key = disk_cache.digest(disk_cache.content_digest([file]), settings, _TABLE_VERSION, _EPISODES_PER_BLOCK)
    index = _read(key, "index", _Index)
    if index and index.graphs == disk_cache.digest(graphs_json(data, index.longest)):
        blocks = [_read(key, f"{index.graphs}.{number}", _Block) for number in range(index.blocks)]
        if all(blocks):
            return EpisodeTable(blocks, index.longest)
    blocks, longest = _pack(episodes)
    index = _Index(len(blocks), longest, disk_cache.digest(graphs_json(data, longest)))
    for number, block in enumerate(blocks):
        disk_cache.write_checked(("episodes", key, f"{index.graphs}.{number}"), msgspec.msgpack.encode(block))
    disk_cache.write_checked(("episodes", key, "index"), msgspec.msgpack.encode(index))
    return EpisodeTable(blocks, longest)


def _read(key: str, name: str, schema: type) -> Any:
    content = disk_cache.read_checked(("episodes", key, name))
    return content and msgspec.msgpack.decode(content, type=schema)


def _row(episode: Episode) -> tuple:
    return episode.instr_id, episode.scan, episode.instruction, episode.heading, episode.path, episode.target


def _pack(episodes: Iterable[Episode]) -> tuple[list[_Block], dict[str, int]]:
    """Returns the blocks, and the place of each house's longest instruction."""
    blocks: list[_Block] = []
    numbers: dict[str, int] = {}
    longest: dict[str, tuple[int, int]] = {}
    remaining = enumerate(episodes)
    while True:
        rows = []
        houses = []
        for place, episode in islice(remaining, _EPISODES_PER_BLOCK):
            rows.append(_encode(_row(episode)) + b",")
            houses.append(numbers.setdefault(episode.scan, len(numbers)))
            candidate = len(episode.instruction.encode()), place
            longest[episode.scan] = max(longest.get(episode.scan, candidate), candidate)
        if not rows:
            return blocks, {scan: place for scan, (_, place) in longest.items()}
        ends = np.cumsum(list(map(len, rows)), dtype=np.int64)
        blocks.append(_Block(b"".join(rows), ends.tobytes(), np.array(houses, np.int32).tobytes()))
