"""`habitat-sdb render`."""

from argparse import Namespace
from pathlib import Path

import numpy as np
from PIL import Image

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import atomic_path
from habitat_sdb.common.outputs import check_output
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.angles import HEADINGS, VIEWS
from habitat_sdb.data.houses import unconnected_house
from habitat_sdb.data.mesh import TO_Z_UP
from habitat_sdb.vision.meshes.formats import scene_files
from habitat_sdb.vision.rays import Rays
from habitat_sdb.vision.sources.base import CameraPose
from habitat_sdb.vision.sources.factory import open_renderer


def _holds_views(path: Path) -> bool:
    if path.suffix == ".npy":
        views = np.load(path, "r")
        return views.ndim == 4 and len(views) == VIEWS and views.dtype == np.uint8
    with Image.open(path) as sheet:
        return sheet.width % HEADINGS == 0 and sheet.height == sheet.width // HEADINGS * VIEWS // HEADINGS


def run(arguments: Namespace) -> None:
    out = arguments.out
    size = arguments.size
    device = resolve_device("auto")
    if out.suffix != ".npy" and Image.registered_extensions().get(out.suffix.lower()) not in Image.SAVE:
        raise UserError(f"--out must end in .npy or in an image type such as .png, not '{out.suffix}'.")
    if not np.isfinite(arguments.at).all():
        raise UserError("--at must be three finite numbers.")
    if out.resolve() in [file.resolve() for file in scene_files(arguments.scene)]:
        raise UserError(f"--out {out} is one of the scene's own files. Choose another name.")
    check_output("--out", out, _holds_views)
    renderer = open_renderer(arguments.renderer, lambda scan: arguments.scene, device)
    # Turning the camera rather than the scene serves both renderers.
    to_file_33 = TO_Z_UP[arguments.up].T
    house = unconnected_house(arguments.scene.stem, np.array([arguments.at]) @ to_file_33)
    pose = CameraPose(house, 0, turn_33=to_file_33)
    views = renderer.look([pose], Rays.of_views(size, size, VisionConfig().vfov_deg, device))[0].cpu().numpy()
    with atomic_path(out) as scratch:
        if out.suffix == ".npy":
            np.save(scratch, views)
        else:
            sheet = views.reshape(-1, HEADINGS, size, size, 3).swapaxes(1, 2).reshape(-1, HEADINGS * size, 3)
            Image.fromarray(sheet).save(scratch, quality=95, subsampling=0, compress_level=1)
    print(
        f"Wrote {out}, with the file's {arguments.up.upper()} axis up"
        + ("" if views.any() else ". It is all black: is --at inside the scene, in Z-up metres?")
    )
