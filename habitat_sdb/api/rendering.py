"""`habitat_sdb.render`."""

from collections.abc import Sequence
from numbers import Integral
from pathlib import Path

import numpy as np
from PIL import Image

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import PathLike
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.angles import HEADINGS
from habitat_sdb.data.houses import unconnected_house
from habitat_sdb.data.mesh import TO_Z_UP
from habitat_sdb.vision.rays import Rays
from habitat_sdb.vision.sources.base import CameraPose
from habitat_sdb.vision.sources.factory import open_renderer


def render(
    scene: PathLike, at: Sequence[float], *, size: int = 224, up: str = "z", renderer: str = "builtin"
) -> np.ndarray:
    """Returns the 36 views from one position in a scene file, as (36, size, size, 3) uint8 RGB.

    `up` is the file's upward axis, "y" or "z". `at` is in metres, in the scene as it stands with Z up.
    """
    position_3 = _position(at)
    if not (isinstance(size, Integral) and 8 <= size <= 2048):
        raise UserError(f"size must be a whole number from 8 to 2048, not {size!r}.")
    if up not in TO_Z_UP:
        raise UserError(f"up must be y or z, not {up!r}.")
    if renderer not in ("builtin", "habitat_sim"):
        raise UserError(f"renderer must be builtin or habitat_sim, not {renderer!r}.")
    path = Path(scene).expanduser()
    device = resolve_device("auto")
    # Turning the camera rather than the scene serves both renderers.
    to_file_33 = TO_Z_UP[up].T
    pose = CameraPose(unconnected_house(path.stem, position_3[None] @ to_file_33), 0, rotation_33=to_file_33)
    rays = Rays.of_views(size, size, VisionConfig().vfov_deg, device)
    return open_renderer(renderer, lambda scan: path, device).look([pose], rays)[0].cpu().numpy()


def sheet(views: np.ndarray) -> Image.Image:
    """Lays out the 36 views in three rows of 12 headings, with the lowest elevation in the first row."""
    _, height, width, _ = views.shape
    rows = views.reshape(-1, HEADINGS, height, width, 3).swapaxes(1, 2)
    return Image.fromarray(rows.reshape(-1, HEADINGS * width, 3))


def _position(at: Sequence[float]) -> np.ndarray:
    problem = f"The camera's position (--at) must be three finite numbers, not {at!r}."
    try:
        position_3 = np.array(at, float).reshape(3)
    except (TypeError, ValueError) as error:
        raise UserError(problem) from error
    if not np.isfinite(position_3).all():
        raise UserError(problem)
    return position_3
