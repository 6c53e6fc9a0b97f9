"""`habitat-sdb render`."""

from argparse import Namespace
from pathlib import Path

import numpy as np
from PIL import Image

from habitat_sdb.api.rendering import render, sheet
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import atomic_path
from habitat_sdb.common.outputs import check_output
from habitat_sdb.data.angles import HEADINGS, VIEWS
from habitat_sdb.vision.meshes.formats import scene_files


def _holds_views(path: Path) -> bool:
    if path.suffix == ".npy":
        views = np.load(path, "r")
        return views.ndim == 4 and len(views) == VIEWS and views.dtype == np.uint8
    with Image.open(path) as image:
        return image.width % HEADINGS == 0 and image.height == image.width // HEADINGS * VIEWS // HEADINGS


def run(arguments: Namespace) -> None:
    out = arguments.out
    if out.suffix != ".npy" and Image.registered_extensions().get(out.suffix.lower()) not in Image.SAVE:
        raise UserError(f"--out must end in .npy or in an image type such as .png, not '{out.suffix}'.")
    if out.resolve() in [file.resolve() for file in scene_files(arguments.scene)]:
        raise UserError(f"--out {out} is one of the scene's own files. Choose another name.")
    check_output("--out", out, _holds_views)
    views = render(arguments.scene, arguments.at, size=arguments.size, up=arguments.up, renderer=arguments.renderer)
    with atomic_path(out) as scratch:
        if out.suffix == ".npy":
            np.save(scratch, views)
        else:
            sheet(views).save(scratch, quality=95, subsampling=0, compress_level=1)
    print(f"Wrote {out}, with the file's {arguments.up.upper()} axis up")
    if not views.any():
        print(
            "It is all black: is --at inside the scene, in Z-up metres? If so, the faces may point outward, and "
            "only their fronts are drawn. Flip them, or make their glTF material doubleSided."
        )
