"""Opens the source of pictures that the vision settings name."""

import dataclasses
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.vision.cameras import focal_length
from habitat_sdb.vision.sources.base import PictureSource

# The file that each paper's code reads, by the encoder that it stands for.
PUBLISHED_FEATURES = {
    "vit_base_patch16_224.orig_in21k_ft_in1k": "pth_vit_base_patch16_224_imagenet.hdf5",
    "resnet152.tv_in1k": "ResNet-152-imagenet.tsv",
    "vit_base_patch16_clip_quickgelu_224.openai": "CLIP-ViT-B-16-views.hdf5",
    "vit_base_patch32_clip_quickgelu_224.openai": "CLIP-ViT-B-32-views.tsv",
}
PUBLISHED_OBJECTS = {
    "reverie": "obj.avg.top3.min80_vit_base_patch16_224_imagenet.hdf5",
    "soon": "filtered_butd_bboxes.hdf5",
}


def finds(locate: Callable[[str], Path], names: Iterable[str]) -> bool:
    for name in names:
        with suppress(UserError):
            return bool(locate(name))
    return False


def resolve_source(vision: VisionConfig, data: DataFolder, scans: Iterable[str]) -> VisionConfig:
    """Returns the settings with every choice made. `auto` takes the papers' pictures where they are to be had."""
    scans = list(scans)
    vision = _with_added_houses(vision, data, scans)
    source = vision.source
    published = PUBLISHED_FEATURES.get(vision.encoder)
    if source == "auto":
        source = "mesh"
        if vision.houses == "matterport3d" and vision.renderer == "builtin" and not vision.added:
            if finds(data.skyboxes, scans):
                source = "skybox"
            elif published and not (vision.augment or vision.gives_pixels) and finds(data.features, [published]):
                source = published
    asked = vision
    vision = dataclasses.replace(vision, source=source)
    if objects := PUBLISHED_OBJECTS.get(str(vision.objects)):
        # REVERIE's stored objects share the views' projection, so they must come from the same network.
        suits = asked.source == "auto" and vision.houses == "matterport3d" and vision.objects == "soon"
        if vision.stored or (suits and finds(data.features, [objects])):
            vision = dataclasses.replace(vision, objects=objects)
    return dataclasses.replace(vision, width=vision.camera[0], height=vision.camera[1])


def _with_added_houses(vision: VisionConfig, data: DataFolder, scans: list[str]) -> VisionConfig:
    """Records which of the houses came from `data add-scan`, so that results say so."""
    added = sorted({scan for scan in scans if data.added(scan)})
    if added and vision.source == "skybox":
        raise UserError(f"{added[0]} is an added house, which has only a mesh. Set vision.source=mesh.")
    if added and len(added) == len(set(scans)):
        return dataclasses.replace(vision, houses="added", added=[])
    return dataclasses.replace(vision, added=added)


def open_renderer(
    name: str,
    locate: Callable[[str], Path],
    device: torch.device,
    budget_gb: float | None = None,
    pixels_per_radian: float | None = None,
) -> PictureSource:
    if name == "habitat_sim":
        from habitat_sdb.vision.sources.habitat_sim import HabitatSimRenderer

        return HabitatSimRenderer(locate, device, budget_gb)
    from habitat_sdb.vision.sources.builtin import BuiltinRenderer

    return BuiltinRenderer(locate, device, budget_gb, pixels_per_radian)


def open_source(vision: VisionConfig, data: DataFolder, device: torch.device, finest: bool = False) -> PictureSource:
    """Opens the configured source. It holds only the detail that the configured views can use, unless `finest`."""
    if vision.source == "skybox":
        from habitat_sdb.vision.sources.skybox import SIMULATOR_FACE, Skyboxes

        return Skyboxes(data.skyboxes, device) if finest else Skyboxes(data.skyboxes, device, SIMULATOR_FACE)
    pixels_per_radian = None if finest else focal_length(*vision.camera[1:])
    locate = partial(data.scene, vision.houses, with_objects=bool(vision.objects))
    return open_renderer(vision.renderer, locate, device, vision.scene_memory_gb, pixels_per_radian)


def for_filming(vision: VisionConfig, data: DataFolder, scan: str, asked: str | None = None) -> VisionConfig:
    """Returns the settings for a video: the run's own pictures or, for stored features, meshes if there are any."""
    if data.added(scan):
        return _with_added_houses(dataclasses.replace(vision, source=asked or "mesh"), data, [scan])
    vision = dataclasses.replace(vision, added=[])
    if not asked and vision.source in ("mesh", "skybox"):
        return vision
    only_skyboxes = not finds(partial(data.scene, vision.houses), [scan]) and finds(data.skyboxes, [scan])
    return dataclasses.replace(vision, source=asked or ("skybox" if only_skyboxes else "mesh"))
