"""Objects' boxes in REVERIE's layout: for each viewpoint and object, the views that show it and where."""

import lzma
import math
import re
import tarfile
import zlib
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import MAX_JSON_BYTES, parse_json, read_json
from habitat_sdb.data.angles import VIEW_ELEVATIONS, VIEW_HEADINGS, VIEWS, camera_axes, direction_of

# The camera that boxes are given in.
WIDTH = 640
HEIGHT = 480
FOCAL = HEIGHT / 2 / math.tan(math.radians(30))
MAX_OBJECTS = 1000

_Pixels = Annotated[float, msgspec.Meta(ge=-10_000, le=10_000)]


class Boxes(msgspec.Struct, gc=False):
    """One object at one viewpoint, with a box in each view that shows it. A box is left, top, width and height."""

    visible_pos: list[Annotated[int, msgspec.Meta(ge=0, lt=VIEWS)]]
    bbox2d: list[tuple[_Pixels, _Pixels, _Pixels, _Pixels]]
    name: str = ""

    def __post_init__(self) -> None:
        if len(self.visible_pos) != len(self.bbox2d) or any(min(box[2:]) <= 0 for box in self.bbox2d):
            raise ValueError("each of `visible_pos` needs a box of some width and height")

    @property
    def _best(self) -> int:
        """The index of the largest box that the frame does not cut or, failing that, of the largest."""

        def merit(index: int) -> tuple[bool, float]:
            left, top, width, height = self.bbox2d[index]
            return left > 0 and top > 0 and left + width < WIDTH and top + height < HEIGHT, width * height

        return max(range(len(self.bbox2d)), key=merit)

    @property
    def size(self) -> tuple[float, float]:
        """The best box's height and width, as fractions of the picture's."""
        return self.bbox2d[self._best][3] / HEIGHT, self.bbox2d[self._best][2] / WIDTH

    @property
    def direction(self) -> tuple[float, float]:
        """The heading and elevation of the best box's centre, in the world's frame."""
        heading, elevation = direction_of(self.rays(np.array(0.5), np.array(0.5)))
        return float(heading % math.tau), float(elevation)

    def rays(self, across: np.ndarray, down: np.ndarray) -> np.ndarray:
        """Returns world directions of depth 1 through points of the best box, which runs from 0 to 1 each way."""
        view = self.visible_pos[self._best]
        left, top, width, height = self.bbox2d[self._best]
        x = (left + across * width - WIDTH / 2) / FOCAL
        y = (top + down * height - HEIGHT / 2) / FOCAL
        return np.stack(np.broadcast_arrays(x, y, 1.0), -1) @ camera_axes(VIEW_HEADINGS[view], VIEW_ELEVATIONS[view])


# By `<scan>_<viewpoint>`, then by object id.
BoxFile = dict[str, dict[str, Boxes]]


def read_boxes(path: Path) -> BoxFile:
    """Returns the visible objects in DUET's merged file, in the published folder, or in an archive of that."""
    if path.is_dir():
        parts = {file.stem: read_json(file, BoxFile) for file in path.glob("[!.]*.json")}
    elif ".tar" in path.suffixes:
        parts = _read_archive(path)
    else:
        parts = {key: {key: objects} for key, objects in read_json(path, BoxFile).items()}
    visible = {
        key: {name: boxes for objects in part.values() for name, boxes in objects.items() if boxes.visible_pos}
        for key, part in parts.items()
    }
    if not 0 < max(map(len, visible.values()), default=0) <= MAX_OBJECTS:
        raise UserError(f"{path} must show 1 to {MAX_OBJECTS:,} objects at its fullest viewpoint.")
    return visible


def _read_archive(path: Path) -> dict[str, BoxFile]:
    parts = {}
    bytes_left = MAX_JSON_BYTES
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                match = re.search(r"(?:^|/)BBox/(\w+)\.json$", member.name)
                file = archive.extractfile(member) if match and member.isfile() else None
                if match and file:
                    bytes_left -= member.size
                    if bytes_left < 0:
                        raise UserError(f"{path} holds more than the limit of 2 GiB of JSON.")
                    parts[match[1]] = parse_json(file.read(), BoxFile, path / member.name)
    except (tarfile.TarError, EOFError, OSError, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"{path} is truncated or is not a tar archive. Copy it again.") from error
    return parts
