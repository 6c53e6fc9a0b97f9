"""What every benchmark's records share, and the checks on it."""

import math
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from habitat_sdb.data.episodes import MAX_INSTRUCTION_BYTES, MAX_PATH_VIEWPOINTS, Episode, Target
from habitat_sdb.data.folder import DataFolder


class Record(msgspec.Struct, omit_defaults=True, kw_only=True, gc=False):
    """One entry of an annotation file: a path, and one or more instructions for it."""

    scan: str
    path: list[str]
    heading: float

    def texts(self) -> Mapping[str, str]:
        """Returns the instructions by episode id."""
        raise NotImplementedError

    def target(self, data: DataFolder) -> Target | None:
        """Returns the object to find, in a benchmark that has one."""
        return None

    def is_in(self, languages: Sequence[str]) -> bool:
        """Returns whether the instructions are in one of these languages. Only RxR's records say."""
        return True

    def episodes(self, data: DataFolder) -> Iterator[Episode]:
        """Yields an episode for each instruction. Raises ValueError, which says what is wrong with the record."""
        if not 0 < len(self.path) <= MAX_PATH_VIEWPOINTS:
            raise ValueError(f"must have 1 to {MAX_PATH_VIEWPOINTS:,} viewpoints")
        if not math.isfinite(self.heading):
            raise ValueError("has no finite heading")
        texts = self.texts()
        if not texts:
            raise ValueError("has no `instructions`")
        house = data.house(self.scan)
        path = tuple(house.walk(self.path))
        target = self.target(data)
        for instr_id, text in texts.items():
            if len(text.encode()) > MAX_INSTRUCTION_BYTES:
                raise ValueError(f"has an instruction longer than the limit of {MAX_INSTRUCTION_BYTES:,} bytes")
            yield Episode(instr_id, house.scan, " ".join(text.replace("\0", " ").split()), self.heading, path, target)
