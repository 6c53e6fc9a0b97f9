"""Copies from the host to a device that leave the host free to go on."""

import numpy as np
import torch
from torch import Tensor


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Returns host values on `device`. On a CPU the result shares their memory.

    A copy from pageable memory waits for the GPU's queue to drain, so this one goes through pinned memory.
    """
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type == "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)
