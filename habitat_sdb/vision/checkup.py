"""Checks one house's pictures, for data that only its user can see. Shapes: N viewpoints, V views (36)."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.angles import HEADINGS, camera_axes
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.houses import House
from habitat_sdb.vision.panoramas import Panoramas
from habitat_sdb.vision.rays import Rays
from habitat_sdb.vision.sources.base import CameraPose, Intrinsics, PictureSource
from habitat_sdb.vision.sources.factory import PUBLISHED_FEATURES, finds, open_source
from habitat_sdb.vision.stored import StoredFeatures

_VIEWPOINTS = 4
_VIEW_SIZE = 160
_ENCODED_VIEWPOINTS = 2
_MAX_BLACK_FRACTION = 0.5
_FLAT_LEVELS = 2.0
_MAX_BLOCKED_FRACTION = 0.25
_MIN_CORRELATION = 0.3
_CLEARANCE_M = 0.2


class Finding(NamedTuple):
    passed: bool
    text: str


class PictureCheck:
    def __init__(self, vision: VisionConfig, data: DataFolder, house: House, device: torch.device) -> None:
        self._vision = vision
        self._data = data
        self._house = house
        self._device = device
        self._plain = dataclasses.replace(vision, augment=False, tune=0, pixels=False, blank=False, checksum=None)
        self.viewpoints = np.unique(np.linspace(0, len(house) - 1, 2 * _VIEWPOINTS + 1)[1::2].astype(int))
        self.views: dict[str, Tensor] = {}  # by source, (N, V, H, W, 3)

    def findings(self) -> Iterator[Finding]:
        rays = Rays.of_views(_VIEW_SIZE, _VIEW_SIZE, 60, self._device)
        for name, vision in self._sources().items():
            try:
                source = open_source(vision, self._data, self._device, finest=True)
                self.views[name] = source.look([CameraPose(self._house, int(v)) for v in self.viewpoints], rays).cpu()
            except UserError as error:
                yield Finding(False, f"{name}: {error}")
                continue
            yield _not_blank(name, self.views[name])
            if name == "builtin":
                yield self._edges_are_clear(source)
        for (first, ours), (second, theirs) in combinations(self.views.items(), 2):
            yield _aligned(f"{first} against {second}", _thumbnails(ours), _thumbnails(theirs), pictures=True)
        yield from self._against_stored()

    def _sources(self) -> dict[str, VisionConfig]:
        vision = self._plain
        scans = [self._house.scan]
        sources = {}
        if finds(partial(self._data.scene, vision.houses), scans):
            is_glb = self._data.scene(vision.houses, scans[0]).suffix == ".glb"
            for renderer in ("builtin", "habitat_sim") if is_glb and find_spec("habitat_sim") else ("builtin",):
                sources[renderer] = dataclasses.replace(vision, source="mesh", renderer=renderer)
        if finds(self._data.skyboxes, scans):
            sources["skybox"] = dataclasses.replace(vision, source="skybox")
        if not sources:
            self._data.scene(vision.houses, scans[0])
        return sources

    def _edges_are_clear(self, source: PictureSource) -> Finding:
        """Checks that few of the graph's edges run into walls, as many do in a turned or shifted mesh."""
        house = self._house
        edges = self._house.edges
        axes_E33 = camera_axes(edges.heading_E, edges.elevation_E)
        poses = [
            CameraPose(house, int(start), rotation_33=axes)
            for start, axes in zip(edges.source_E, axes_E33, strict=True)
        ]
        if not poses:
            return Finding(True, "builtin: the graph has no edges to check")
        depth_E = source.depth(poses, Intrinsics(3, 3, 100.0))[:, 1, 1].cpu().numpy()
        length_E = np.linalg.norm(house.position_N3[edges.target_E] - house.position_N3[edges.source_E], axis=1)
        blocked = np.mean((depth_E > 0) & (depth_E < length_E - _CLEARANCE_M))
        advice = (
            ""
            if blocked < _MAX_BLOCKED_FRACTION
            else ". The mesh is turned or shifted: it must be Z-up, in the graph's frame"
        )
        return Finding(not advice, f"builtin: the mesh blocks {blocked:.0%} of the graph's edges{advice}")

    def _against_stored(self) -> Iterator[Finding]:
        name = self._vision.source if self._vision.stored else PUBLISHED_FEATURES.get(self._vision.encoder)
        name = None if self._vision.patch_tokens else name
        if not (name and self.views and (self._vision.stored or finds(self._data.features, [name]))):
            return
        nodes = torch.from_numpy(self.viewpoints[:_ENCODED_VIEWPOINTS]).to(self._device)
        opening = self._data, [self._house], self._device
        stored = StoredFeatures(dataclasses.replace(self._plain, source=name), *opening).features(nodes).cpu()
        kind = "skybox" if "skybox" in self.views else "mesh"
        live = Panoramas(dataclasses.replace(self._plain, source=kind), *opening).features(nodes).cpu()
        title = f"live features ({kind}, {self._vision.encoder}) against {name}"
        if live.shape != stored.shape:
            yield Finding(
                False, f"{title}: {live.size(2)} wide against {stored.size(2)}. Choose the file's vision= preset"
            )
            return
        cosine = F.cosine_similarity(live, stored, dim=2).mean()
        yield _aligned(f"{title}, mean cosine {cosine:.3f}", live.unflatten(1, (3, -1)), stored.unflatten(1, (3, -1)))


def _not_blank(name: str, views_NVHW3: Tensor) -> Finding:
    black = (views_NVHW3.amax(-1) == 0).float().mean()
    if black > _MAX_BLACK_FRACTION or views_NVHW3.flatten(1, -2).float().std(1).max() < _FLAT_LEVELS:
        return Finding(False, f"{name}: the views are blank ({black:.0%} black). Is this the graph's house, and Z-up?")
    return Finding(True, f"{name}: {black:.0%} of pixels are black")


def _thumbnails(views_NVHW3: Tensor) -> Tensor:
    """Returns the views shrunk to (N, 3 rows, 12 headings, RGB, 16, 16)."""
    small = F.adaptive_avg_pool2d(views_NVHW3.flatten(0, 1).permute(0, 3, 1, 2).float(), 16)
    return small.unflatten(0, (-1, 3, HEADINGS))


def _aligned(title: str, ours: Tensor, theirs: Tensor, pictures: bool = False) -> Finding:
    """Checks that two arrays of (N, 3 rows, 12 headings, ...) agree best when not turned, mirrored or inverted."""
    # What all headings share, such as a bright ceiling, would agree under any turn.
    ours, theirs = (values - values.mean(2, keepdim=True) for values in (ours, theirs))
    forms = {"": theirs, "mirrored and ": theirs.flip([2, 5] if pictures else [2]).roll(1, 2)}
    forms["upside down and "] = theirs.flip([1, 4] if pictures else [1])
    correlation = {
        f"{form}turned by {30 * turn} degrees": F.cosine_similarity(
            ours.flatten(), values.roll(turn, 2).flatten(), 0
        ).item()
        for form, values in forms.items()
        for turn in range(HEADINGS)
    }
    best = max(correlation, key=correlation.__getitem__)
    upright = next(iter(correlation))
    if correlation[best] < _MIN_CORRELATION:
        return Finding(False, f"{title}: they are unrelated (correlation {correlation[upright]:.2f})")
    if best != upright:
        return Finding(False, f"{title}: they agree best when one is {best}")
    return Finding(True, f"{title}: they face the same way (correlation {correlation[upright]:.2f})")
