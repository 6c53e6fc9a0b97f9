"""`habitat-sdb doctor`."""

import platform
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageDraw

from habitat_sdb.cli.options import experiment_config
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import atomic_path, cache_folder
from habitat_sdb.common.outputs import check_output
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.configs.loading import DEFAULT_EXPERIMENT
from habitat_sdb.data.angles import camera_axes
from habitat_sdb.data.folder import open_data
from habitat_sdb.data.mesh import Mesh, Surface, plain_texture
from habitat_sdb.vision.cameras import pinhole
from habitat_sdb.vision.checkup import PictureCheck
from habitat_sdb.vision.raster.factory import rasteriser_for
from habitat_sdb.vision.scene import build_scene
from habitat_sdb.vision.sources.habitat_sim import open_context

_PACKAGES = ("habitat-sdb", "torch", "numba", "numpy", "timm", "habitat-lab", "habitat-baselines")
_SOFTWARE = ExifTags.Base.Software


def run(arguments: Namespace) -> None:
    config = experiment_config(DEFAULT_EXPERIMENT, arguments)
    device = resolve_device(config.device)
    _describe_machine(device)
    if device.type == "cuda" and not arguments.scan:
        _check_gpu(device)
    if not arguments.scan:
        return
    out = arguments.out or Path(f"doctor_{arguments.scan}.png")
    check_output("--out", out, lambda earlier: Image.open(earlier).getexif().get(_SOFTWARE) == "habitat-sdb")
    data = open_data(config.data, config.benchmark.name)
    house = data.house(arguments.scan)
    checkup = PictureCheck(config.vision, data, house, device)
    failures = _print_findings(checkup.findings())
    if checkup.views:
        _write_sheet(out, checkup.views, [house.viewpoints[index] for index in checkup.viewpoints])
        print(f"Wrote {out}: each viewpoint's level views, from north, clockwise")
    if failures:
        raise UserError(f"{failures} of the checks on {house.scan} failed.")


def _describe_machine(device: torch.device) -> None:
    print(f"Python {platform.python_version()}, " + ", ".join(f"{name} {version(name)}" for name in _PACKAGES))
    if device.type == "cuda":
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info(device))
        print(f"Device: {torch.cuda.get_device_name(device)}, {free:.0f} of {total:.0f} GB free")
    else:
        print(f"Device: CPU, {torch.get_num_threads()} threads")
    print(f"Cache: {cache_folder()}")
    corners = np.array([[[0, 1, 9], [-9, 1, -9], [9, 1, -9]]], np.float32)
    scene = build_scene(Mesh([Surface(corners, 0 * corners[..., :2], plain_texture((255, 0, 0)))])).to(device)
    camera = torch.from_numpy(pinhole(np.zeros(3), camera_axes(0.0, 0.0), 8, 8, 8.0)).to(device)
    if not (rasteriser_for(device).draw([scene], camera, 8, 8) == 255).all():
        raise UserError(f"The built-in renderer draws a test triangle wrongly on {device}. Try device=cpu.")
    print("Renderer builtin: works")
    try:
        open_context(device)
        print("Renderer habitat_sim: works")
    except UserError as error:
        print(f"Renderer habitat_sim: {error}")


def _check_gpu(device: torch.device) -> None:
    from habitat_sdb.trainers.device_check import check_training_step
    from habitat_sdb.vision.device_check import findings

    failures = _print_findings(findings(device)) + _print_findings([check_training_step(device)])
    if failures:
        raise UserError(f"{failures} of the checks on {device} failed.")


def _print_findings(findings: Iterable[tuple[bool, str]]) -> int:
    """Prints each finding, and returns how many failed."""
    failures = 0
    for passed, text in findings:
        print(f"{'ok  ' if passed else 'FAIL'}  {text}", flush=True)
        failures += not passed
    return failures


def _write_sheet(path: Path, views: Mapping[str, torch.Tensor], viewpoints: Sequence[str]) -> None:
    rows = []
    for index, viewpoint in enumerate(viewpoints):
        for name, views_NVHW3 in views.items():
            row = Image.fromarray(np.hstack(list(views_NVHW3[index, 12:24].numpy())))
            ImageDraw.Draw(row).text((4, 4), f"{name}  {viewpoint}", font_size=14, stroke_width=2, stroke_fill="black")
            rows.append(np.asarray(row))
    sheet = Image.fromarray(np.vstack(rows))
    exif = sheet.getexif()
    exif[_SOFTWARE] = "habitat-sdb"
    with atomic_path(path) as scratch:
        sheet.save(scratch, Image.registered_extensions().get(path.suffix.lower(), "PNG"), exif=exif)
