"""Compares a device's pictures with the CPU's, and measures their rates. It needs no data and no download."""

import copy
import io
import math
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from habitat_sdb.common.tensors import synchronize
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.houses import House, unconnected_house
from habitat_sdb.vision.compiled import TOLERANCE, relative_error
from habitat_sdb.vision.encoders import TimmEncoder, for_inference
from habitat_sdb.vision.overlap import render_and_encode
from habitat_sdb.vision.raster.factory import rasteriser_for
from habitat_sdb.vision.raster.first_use import CpuFallback
from habitat_sdb.vision.rays import Rays
from habitat_sdb.vision.rooms import camera_positions, noise_image, rooms_mesh
from habitat_sdb.vision.scene import Scene, build_scene
from habitat_sdb.vision.sources.base import CameraPose, PictureSource
from habitat_sdb.vision.sources.builtin import BuiltinRenderer
from habitat_sdb.vision.sources.skybox import SIMULATOR_FACE, Skyboxes


class _Workload(NamedTuple):
    triangles: int
    texture_size: int
    view_size: int
    panoramas: int  # in a batch
    encoder: str
    timed_s: float


_WORKLOADS = {
    "cuda": _Workload(250_000, 512, 224, 16, "vit_base_patch16_224", 2.0),
    "cpu": _Workload(5_000, 32, 32, 3, "test_resnet", 0.0),
}
_CPU = torch.device("cpu")
_COMPARED_PANORAMAS = 3
# A misplaced face falls far below this.
_MIN_PSNR = 40


def findings(device: torch.device) -> Iterator[tuple[bool, str]]:
    """Yields whether each check passed, and a line about it. A check that raises has failed, and the rest still run."""
    checks = _Checks(device)
    for name, check in (("Rasteriser", checks.rasteriser), ("Skyboxes", checks.skyboxes), ("Encoder", checks.encoder)):
        try:
            passed, text = check()
        except Exception as error:
            passed = False
            text = textwrap.shorten(f"{type(error).__name__}: {error}", 200)
        yield passed, f"{name}: {text}"


class _BuiltScenes(BuiltinRenderer):
    """Draws scenes that are already in memory, so that a check leaves nothing in the cache."""

    def __init__(self, scenes: dict[House, Scene], device: torch.device) -> None:
        super().__init__(Path, device)
        self._scenes = scenes

    def _key_of(self, house: House) -> str:
        return house.scan

    def _load(self, house: House) -> Scene:
        return self._scenes[house].to(self._device)


class _Checks:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._workload = _WORKLOADS[device.type]
        count = self._workload.panoramas
        self._houses = [unconnected_house(str(seed), camera_positions(count, seed)) for seed in range(2)]
        self._poses = [CameraPose(self._houses[viewpoint % 2], viewpoint) for viewpoint in range(count)]

    def rasteriser(self) -> tuple[bool, str]:
        driver = rasteriser_for(self._device)
        if isinstance(driver, CpuFallback):
            return False, f"it runs only on the CPU ({driver.failure})"
        psnr = self._psnr(self._renderer, _BuiltScenes(self._scenes, _CPU))
        rate = self._rate(lambda: len(self._renderer.look(self._poses, self._rays)))
        work = f"two houses of {self._workload.triangles:,} triangles"
        return psnr >= _MIN_PSNR, f"{_agreement(psnr)}; {rate:,.0f} panoramas/s in {work}"

    def skyboxes(self) -> tuple[bool, str]:
        with tempfile.TemporaryDirectory() as folder:
            self._write_skyboxes(Path(folder))
            source = Skyboxes(Path(folder).joinpath, self._device, SIMULATOR_FACE)
            psnr = self._psnr(source, Skyboxes(Path(folder).joinpath, _CPU, SIMULATOR_FACE))
            rate = self._rate(lambda: len(source.look(self._poses, self._rays)))
        return psnr >= _MIN_PSNR, f"{_agreement(psnr)}; {rate:,.0f} panoramas/s decoded and looked up"

    @torch.no_grad()
    def encoder(self) -> tuple[bool, str]:
        """Runs the compiled encoder beside the rasteriser, as training does. Its weights are random."""
        reference = TimmEncoder(VisionConfig(encoder=self._workload.encoder), pretrained=False)
        encoder = for_inference(copy.deepcopy(reference), self._device, compile=True)

        def render(poses: Sequence[CameraPose]) -> Tensor:
            return self._renderer.look(poses, self._rays).flatten(0, 1)

        def features() -> Tensor:
            return torch.cat(list(render_and_encode(batches, render, encoder, self._device)))

        batches = [self._poses, self._poses[::-1]]
        found_ND = features()
        if encoder.compiled and encoder.compiled.failure:
            return False, f"it runs only uncompiled ({encoder.compiled.failure})"
        rows = np.linspace(0, len(found_ND) - 1, 6).astype(int).tolist()
        views = torch.cat([render(poses) for poses in batches])[rows].cpu()
        error = relative_error(found_ND[rows].cpu(), reference(views))
        rate = self._rate(lambda: len(features()) / self._rays.shape[0])
        text = f"compiled {self._workload.encoder} is {error:.1%} from the CPU's float32"
        return error <= TOLERANCE, f"{text}; {rate:,.0f} panoramas/s rendered and encoded"

    @cached_property
    def _scenes(self) -> dict[House, Scene]:
        size = self._workload.triangles, self._workload.texture_size
        return {house: build_scene(rooms_mesh(*size, seed)) for seed, house in enumerate(self._houses)}

    @cached_property
    def _renderer(self) -> PictureSource:
        renderer = _BuiltScenes(self._scenes, self._device)
        # Until a house has loaded, its size is unknown and houses are drawn one at a time.
        renderer.look(self._poses, self._rays)
        return renderer

    @cached_property
    def _rays(self) -> Rays:
        return self._rays_on(self._device)

    def _rays_on(self, device: torch.device) -> Rays:
        return Rays.of_views(self._workload.view_size, self._workload.view_size, VisionConfig().vfov_deg, device)

    def _write_skyboxes(self, root: Path) -> None:
        rng = np.random.default_rng(0)
        photographs = [io.BytesIO() for _ in range(7)]
        for photograph in photographs:
            noise_image(2 * self._workload.texture_size, rng).save(photograph, "JPEG", quality=90)
        for house in self._houses:
            (root / house.scan).mkdir()
            for viewpoint in house.viewpoints:
                for face, choice in enumerate(rng.permutation(len(photographs))[:6]):
                    path = root / house.scan / f"{viewpoint}_skybox{face}_sami.jpg"
                    path.write_bytes(photographs[choice].getvalue())

    def _psnr(self, source: PictureSource, reference: PictureSource) -> float:
        """Returns the worst of a batch's last few panoramas, in decibels. The CPU draws each of them alone."""
        rays = self._rays_on(_CPU)
        found = source.look(self._poses, self._rays)[-_COMPARED_PANORAMAS:].cpu()
        expected = torch.cat([reference.look([pose], rays) for pose in self._poses[-_COMPARED_PANORAMAS:]])
        squared_error = float((found.float() - expected).square().flatten(1).mean(1).max())
        return 10 * math.log10(255**2 / squared_error) if squared_error else math.inf

    def _rate(self, work: Callable[[], float]) -> float:
        """Returns how much `work` does in a second, by the amount that it returns. It must already be compiled."""
        synchronize(self._device)
        start = time.perf_counter()
        amount = 0.0
        while not amount or time.perf_counter() - start < self._workload.timed_s:
            amount += work()
            synchronize(self._device)
        return amount / (time.perf_counter() - start)


def _agreement(psnr: float) -> str:
    return "the same pixels as the CPU" if math.isinf(psnr) else f"a PSNR of {psnr:.0f} dB against the CPU"
