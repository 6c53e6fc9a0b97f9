"""R2R and R4R, and augmented sets in their layout."""

from habitat_sdb.data.benchmarks.records import Record
from habitat_sdb.data.benchmarks.token_ids import text_of


class PathRecord(Record, kw_only=True):
    """Holds a path's `instructions`, or else one instruction with its `instr_id`, as text or as token ids."""

    path_id: int | str | None = None
    instructions: list[str] = []  # noqa: RUF012
    instruction: str | list[str] | None = None
    instr_id: int | str | None = None
    instr_encoding: list[int] = []  # noqa: RUF012
    generated: str | None = None  # "template" or "speaker", where no person wrote the instructions

    def texts(self) -> dict[str, str]:
        given = [self.instruction] if isinstance(self.instruction, str) else self.instruction
        if self.instr_id is not None and given:
            if len(given) > 1:
                raise ValueError("has several texts for one `instr_id`. Keep one, or list them as `instructions`")
            return {str(self.instr_id): given[0]}
        listed = self.instructions or given or []
        if not listed and self.instr_encoding:
            listed = [text_of(self.instr_encoding)]
        if self.instr_id is not None and len(listed) == 1 and (self.path_id is None or not self.instructions):
            return {str(self.instr_id): listed[0]}
        if self.path_id is None:
            raise ValueError("has no `path_id`")
        return {f"{self.path_id}_{number}": text for number, text in enumerate(listed)}
