"""RxR's guide annotations, in English, Hindi and Telugu."""

from collections.abc import Sequence

from habitat_sdb.data.benchmarks.records import Record


class RxrRecord(Record, kw_only=True):
    """One guide's instruction for a path."""

    instruction_id: int
    instruction: str
    language: str
    path_id: int | None = None

    def texts(self) -> dict[str, str]:
        return {str(self.instruction_id): self.instruction}

    def is_in(self, languages: Sequence[str]) -> bool:
        """Returns whether the instruction is in one of these languages. `en` stands for both en-IN and en-US."""
        return not languages or self.language in languages or self.language.partition("-")[0] in languages
