"""Keeps decoded scenes and each viewpoint's features on disk."""

import os
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from habitat_sdb.common import disk_cache
from habitat_sdb.vision.scene import Scene

# This is part of the key of every cached scene and feature. Raise it with any change to the pixels, to what an encoder
# is given, or to the layout of a cached scene. A test holds each of those to a golden file named after this number.
PICTURE_VERSION = 2


def has_features(key: str) -> bool:
    return os.path.exists(disk_cache.entry("features", key))


def write_features(key: str, name: str, features: Tensor) -> None:
    disk_cache.write_checked(("features", key, name), features.cpu().contiguous().view(torch.uint8).numpy().tobytes())


def read_features(key: str, name: str, like: Tensor) -> Tensor | None:
    """Returns the features on the CPU, in the shape and type of `like`, or None if they are missing or damaged."""
    content = disk_cache.read_checked(("features", key, name))
    if content is None or len(content) != like.nbytes:
        return None
    return torch.frombuffer(bytearray(content), dtype=like.dtype).view(like.shape)


def write_scene(key: str, scene: Scene) -> None:
    disk_cache.keep(_scene_path(key), scene.bytes, partial(_save_scene, key, scene))


def read_scene(key: str) -> Scene | None:
    """Returns the scene on the CPU, or None if it is missing or damaged. It is mapped, so processes share one copy."""
    with suppress(OSError, SafetensorError), safe_open(_scene_path(key), "pt") as file:
        scene = Scene(*map(file.get_tensor, Scene._fields))
        if file.metadata() == _checksum(key, scene):
            return scene
    return None


def _scene_path(key: str) -> Path:
    return disk_cache.entry("scenes", f"{key}.safetensors")


def _save_scene(key: str, scene: Scene, path: Path) -> None:
    try:
        save_file(scene._asdict(), path, _checksum(key, scene))
    except SafetensorError as error:
        raise OSError(str(error)) from error


def _checksum(key: str, scene: Scene) -> dict[str, str]:
    parts = [(part.dtype, tuple(part.shape), zlib.crc32(part.view(torch.uint8).numpy().data)) for part in scene]
    return {"checksum": disk_cache.digest(key, parts)}
