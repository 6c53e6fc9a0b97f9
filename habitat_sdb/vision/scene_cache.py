"""Decoded scenes on disk. A file is mapped, not read, so on a CPU every process shares one copy."""

import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from habitat_sdb.common import disk_cache
from habitat_sdb.vision.scene import Scene


def write(key: str, scene: Scene) -> None:
    disk_cache.keep(_path(key), scene.bytes, partial(_save, key, scene))


def read(key: str) -> Scene | None:
    """Returns the scene on the CPU, or None if it is missing or damaged."""
    with suppress(OSError, SafetensorError), safe_open(_path(key), "pt") as file:
        scene = Scene(*map(file.get_tensor, Scene._fields))
        if file.metadata() == _checksum(key, scene):
            return scene
    return None


def _path(key: str) -> Path:
    return disk_cache.entry("scenes", f"{key}.safetensors")


def _save(key: str, scene: Scene, path: Path) -> None:
    try:
        save_file(scene._asdict(), path, _checksum(key, scene))
    except SafetensorError as error:
        raise OSError(str(error)) from error


def _checksum(key: str, scene: Scene) -> dict[str, str]:
    parts = [(part.dtype, tuple(part.shape), zlib.crc32(part.view(torch.uint8).numpy().data)) for part in scene]
    return {"checksum": disk_cache.digest(key, parts)}
