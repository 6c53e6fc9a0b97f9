"""Reads Matterport3D's skybox photographs, as six faces or the simulator's strip. Shapes: N poses, S pixels."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from habitat_sdb.common.errors import UserError, name_a_few
from habitat_sdb.common.transfer import upload
from habitat_sdb.data.houses import House
from habitat_sdb.vision.cameras import pixel_rays
from habitat_sdb.vision.raster.factory import rasteriser_for
from habitat_sdb.vision.rays import Rays
from habitat_sdb.vision.sources.base import CameraPose, Intrinsics, PictureSource

# Published features come from faces that the simulator's script shrank to this size.
SIMULATOR_FACE = 512
_MAX_FACE = 4096


class Skyboxes(PictureSource):
    def __init__(self, locate: Callable[[str], Path], device: torch.device, finest: int = _MAX_FACE) -> None:
        """`locate` gives a scan's folder of photographs. Faces are shrunk to at most `finest` pixels."""
        self._locate = locate
        self._device = device
        self._finest = finest
        self._paths: dict[House, list[list[Path]]] = {}
        # A video asks for one viewpoint through one camera many times over.
        self._latest_faces = lru_cache(2)(self._faces)
        self._pixel_rays = lru_cache(2)(lambda intrinsics: Rays(pixel_rays(*intrinsics[:3]), intrinsics.focal, device))

    def files(self, house: House) -> list[Path]:
        return [path for paths in self._photographs(house) for path in paths]

    def look(self, poses: Sequence[CameraPose], rays: Rays) -> Tensor:
        # Finer faces than the rays can use would alias.
        size = min(2 ** math.ceil(math.log2(2 * rays.pixels_per_radian)), self._finest)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            decoded = pool.map(lambda pose: self._latest_faces(pose.house, pose.viewpoint, size), poses)
            faces = [upload(faces_6SS, self._device) for faces_6SS in decoded]
        to_camera_N33 = np.array(
            [pose.rotation_33 @ pose.house.rotation_N33[pose.viewpoint] for pose in poses], np.float32
        )
        rotations_N9 = upload(to_camera_N33.swapaxes(1, 2).reshape(-1, 9), self._device)
        return rasteriser_for(self._device).look_up(faces, rotations_N9, rays.unit_P3).view(-1, *rays.shape)

    def picture(self, pose: CameraPose, intrinsics: Intrinsics) -> Image.Image:
        return Image.fromarray(self.look([pose], self._pixel_rays(intrinsics))[0].cpu().numpy())

    def _photographs(self, house: House) -> list[list[Path]]:
        """Returns each viewpoint's strip where the simulator's script has made one, and otherwise its six faces."""
        if house not in self._paths:
            folder = self._locate(house.scan)
            present = set(os.listdir(folder))
            chosen = []
            for viewpoint in house.viewpoints:
                strip = [f"{viewpoint}_skybox_small.jpg"]
                faces = [f"{viewpoint}_skybox{n}_sami.jpg" for n in range(6)]
                finer = self._finest > SIMULATOR_FACE and present.issuperset(faces)
                chosen.append(strip if strip[0] in present and not finer else faces)
            if missing := [name for names in chosen for name in names if name not in present]:
                raise UserError(f"{folder} lacks {name_a_few(missing)}. Unpack this house's skybox archive again.")
            self._paths[house] = [[folder / name for name in names] for names in chosen]
        return self._paths[house]

    def _faces(self, house: House, viewpoint: int, size: int) -> np.ndarray:
        """Returns (6, S, S) int32 colours, 0x00BBGGRR, with a border that repeats each face's edge."""
        paths = self._photographs(house)[viewpoint]
        faces = [face for path in paths for face in _decode_faces(path, 6 // len(paths), size)]
        if len({face.shape for face in faces}) > 1:
            raise UserError(f"{paths[0]} and the faces beside it differ in size. Copy them again.")
        return np.pad(np.stack(faces) & 0xFFFFFF, ((0, 0), (1, 1), (1, 1)), "edge")


def _decode_faces(path: Path, count: int, max_size: int) -> list[np.ndarray]:
    """Returns the square faces that a file holds side by side, averaged down to at most `max_size` pixels."""
    check_photograph(path, strip=count > 1)
    try:
        image: Image.Image = Image.open(path, formats=["JPEG"])
        image.load()
    except OSError as error:
        raise UserError(f"{path} is damaged. Copy it again.") from error
    if image.mode != "RGB":
        image = image.convert("RGB")
    size = min(image.height, max_size)
    if image.height % size:
        image = image.resize((count * size, size), Image.Resampling.BOX)
    elif image.height > size:
        image = image.reduce(image.height // size)
    return np.hsplit(np.frombuffer(image.tobytes("raw", "RGBX"), "<i4").reshape(size, -1), count)


def check_photograph(path: Path, strip: bool) -> None:
    """Checks a JPEG file's header and end, without decoding it."""
    try:
        with Image.open(path, formats=["JPEG"]) as image:
            width, height = image.size
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - 256, 0))
            whole = b"\xff\xd9" in file.read()
    except (OSError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} is not a readable JPEG file. Copy it again.") from error
    if not whole:
        raise UserError(f"{path} is truncated. Copy it again.")
    if width != height * (6 if strip else 1) or height > _MAX_FACE:
        shape = "six squares side by side" if strip else "a square"
        raise UserError(f"{path} is {width} x {height}, but must be {shape} of at most {_MAX_FACE} pixels.")
