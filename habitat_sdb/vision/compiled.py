"""Runs a frozen image network under `torch.compile`, and trusts it only once it has matched the eager one."""

import sys
import textwrap
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

# Of a feature vector's length. Rounding in bf16 stays well below this, and a wrong kernel lands far above it.
TOLERANCE = 0.1


def relative_error(found_ND: Tensor, expected_ND: Tensor) -> float:
    """Returns the worst row's error as a fraction of its length, or NaN if a value is not a number."""
    error_N = (found_ND.float() - expected_ND.float()).norm(dim=1)
    return float((error_N / expected_ND.float().norm(dim=1).clamp_min(1e-6)).max())


class CompiledNetwork:
    """Compiles only a few batch sizes. If that fails or changes the features, it says so once and runs eagerly."""

    def __init__(self, network: nn.Module) -> None:
        self.failure: str | None = None
        self._eager = network
        self._checked_shapes: set[torch.Size] = set()

    def __call__(self, images_N3HW: Tensor, batch_sizes: Sequence[int]) -> Tensor:
        """Runs in passes of the given sizes, which are in falling order. Only the last pass is padded."""
        if self.failure is None:
            try:
                return self._in_passes(images_N3HW, batch_sizes)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self.failure = textwrap.shorten(str(error) or repr(error), 160)
                print(f"The image encoder runs uncompiled, which is slower ({self.failure}).", file=sys.stderr)
        return torch.cat([self._eager(images) for images in images_N3HW.split(batch_sizes[0])])

    @cached_property
    def _compiled(self) -> Callable[[Tensor], Tensor]:
        return torch.compile(self._eager, dynamic=False)

    def _in_passes(self, images_N3HW: Tensor, batch_sizes: Sequence[int]) -> Tensor:
        features = []
        while len(images_N3HW):
            size = next((size for size in batch_sizes if size <= len(images_N3HW)), batch_sizes[-1])
            features.append(self._run(images_N3HW[:size], size))
            images_N3HW = images_N3HW[size:]
        return torch.cat(features)

    def _run(self, images_N3HW: Tensor, size: int) -> Tensor:
        count = len(images_N3HW)
        # A fresh tensor has the same strides and alignment every time, so that one graph serves each size.
        padded = images_N3HW.new_zeros(size, *images_N3HW.shape[2:], 3).permute(0, 3, 1, 2)
        padded[:count] = images_N3HW
        features_ND = self._compiled(padded)[:count]
        if padded.shape not in self._checked_shapes:
            error = relative_error(features_ND, self._eager(images_N3HW))
            if not error <= TOLERANCE:
                raise ValueError(f"its compiled features differ by {error:.0%}")
            self._checked_shapes.add(padded.shape)
        return features_ND
