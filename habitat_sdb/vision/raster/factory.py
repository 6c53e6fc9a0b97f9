"""Chooses the rasteriser's driver for a device. It is imported on first use, since numba is slow to load."""

import importlib
from functools import cache
from typing import Any

import torch


def rasteriser_for(device: torch.device) -> Any:
    """Returns the device's driver, which has `draw`, `resample` and `look_up`."""
    return _cuda_driver(device) if device.type == "cuda" else importlib.import_module("habitat_sdb.vision.raster.cpu")


@cache
def _cuda_driver(device: torch.device) -> Any:
    from habitat_sdb.vision.raster.first_use import checked_driver

    return checked_driver("habitat_sdb.vision.raster.gpu", device)
