"""REVERIE: go to an object and name it."""

from habitat_sdb.data.benchmarks.records import Record
from habitat_sdb.data.benchmarks.token_ids import text_of
from habitat_sdb.data.episodes import Target
from habitat_sdb.data.folder import DataFolder


class ReverieRecord(Record, kw_only=True):
    """A path with its `instructions` or, in DUET's pretraining files, one instruction with its goals in `pos_vps`."""

    heading: float = 0.0
    instructions: list[str] = []  # noqa: RUF012
    id: int | str | None = None
    path_id: int | str | None = None
    objId: int | str | None = None
    instr_id: str | None = None
    instruction: str | None = None
    instr_encoding: list[int] = []  # noqa: RUF012
    pos_vps: list[str] = []  # noqa: RUF012

    def texts(self) -> dict[str, str]:
        if self.instr_id is not None and not self.instructions and (self.instruction or self.instr_encoding):
            return {self.instr_id: self.instruction or text_of(self.instr_encoding)}
        if self.objId is not None and self.path_id is not None:
            stem: int | str | None = f"{self.path_id}_{self.objId}"
        else:
            stem = self.instr_id if self.id is None else self.id
        if stem is None:
            raise ValueError("has neither `id` nor `path_id` and `objId`")
        return {f"{stem}_{number}": text for number, text in enumerate(self.instructions)}

    def target(self, data: DataFolder) -> Target | None:
        if self.pos_vps and self.objId is None:
            return self._listed_target(data)
        if self.objId is None:
            return None
        boxes = data.boxes("reverie", self.scan)
        goals = tuple(index for index, visible in enumerate(boxes) if str(self.objId) in visible)
        if not goals:
            raise ValueError(f"seeks object {self.objId}, which the boxes never show. Use those of the same release")
        return Target(goals, (str(self.objId),) * len(goals))

    def _listed_target(self, data: DataFolder) -> Target:
        """Returns the target of a pretraining record, whose id is PATH_OBJECT_NUMBER."""
        house = data.house(self.scan)
        parts = str(self.instr_id).split("_")
        if len(parts) < 2:
            raise ValueError("has no `objId`, and no `instr_id` that names its object")
        goals = tuple(house.index[viewpoint] for viewpoint in self.pos_vps if viewpoint in house.index)
        if not goals:
            raise ValueError(f"has no viewpoint of house {self.scan} in `pos_vps`")
        return Target(goals, (parts[1],) * len(goals))
