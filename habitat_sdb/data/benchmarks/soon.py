"""SOON: go to a described object and point at it."""

import msgspec

from habitat_sdb.data.benchmarks.records import Record
from habitat_sdb.data.episodes import Target
from habitat_sdb.data.folder import DataFolder

EVALUATION_HEADING = 1.52
CORNERS = ("left_top", "right_top", "right_bottom", "left_bottom")


class Angles(msgspec.Struct):
    """A direction in the world's frame, in radians."""

    heading: float
    elevation: float


class Outline(msgspec.Struct):
    """The corners of the target object, as seen from one viewpoint."""

    left_top: Angles
    right_top: Angles
    right_bottom: Angles
    left_bottom: Angles
    center: Angles | None = None


class PseudoLabel(msgspec.Struct):
    """The detected object that DUET's files take for the target."""

    obj_id: int | str


class Sighting(msgspec.Struct, omit_defaults=True):
    """A goal viewpoint, and where the target is seen from it."""

    image_id: str
    target: Outline
    pseudo_label: PseudoLabel | None = None


class Description(msgspec.Struct):
    """An instruction. Its parts are not read."""

    full: str


class SoonRecord(Record, kw_only=True):
    """One start for an object's description, in DUET's form."""

    path_id: int | str
    instructions: list[Description]
    heading: float = EVALUATION_HEADING
    bboxes: list[Sighting] = []  # noqa: RUF012

    def __post_init__(self) -> None:
        # The benchmark gives no heading of its own, and published scores all start from this one.
        self.heading = EVALUATION_HEADING

    def texts(self) -> dict[str, str]:
        return {f"{self.path_id}_{number}": text.full for number, text in enumerate(self.instructions)}

    def target(self, data: DataFolder) -> Target | None:
        house = data.house(self.scan)
        seen = {house.index[box.image_id]: box for box in self.bboxes if box.image_id in house.index}
        if not seen:
            if self.bboxes:
                raise ValueError(f"has no box at any viewpoint of house {self.scan}")
            return None
        labels = tuple(str(box.pseudo_label.obj_id) if box.pseudo_label else None for box in seen.values())
        corners = ([getattr(box.target, name) for name in CORNERS] for box in seen.values())
        return Target(tuple(seen), labels, tuple(tuple((c.heading, c.elevation) for c in four) for four in corners))
