"""One viewpoint's features on disk."""

import os

import torch
from torch import Tensor

from habitat_sdb.common import disk_cache


def has_any(key: str) -> bool:
    return os.path.exists(disk_cache.entry("features", key))


def write(key: str, name: str, features: Tensor) -> None:
    disk_cache.write_checked(("features", key, name), features.cpu().contiguous().view(torch.uint8).numpy().tobytes())


def read(key: str, name: str, like: Tensor) -> Tensor | None:
    """Returns the features on the CPU, in the shape and type of `like`, or None if they are missing or damaged."""
    content = disk_cache.read_checked(("features", key, name))
    if content is None or len(content) != like.nbytes:
        return None
    return torch.frombuffer(bytearray(content), dtype=like.dtype).view(like.shape)
