"""Taking a renderer's frames without a trip through the host, once that has been seen to give the same frames."""

import sys
import textwrap
from collections.abc import Callable

import torch
from torch import Tensor

from habitat_sdb.common.transfer import upload


class GpuTransfer:
    def __init__(self, device: torch.device, enabled: bool) -> None:
        self.enabled = enabled
        self._device = device
        self._checked_kinds: set[str] = set()

    def frames(self, draw: Callable[[bool], Tensor], kind: str) -> Tensor:
        """Returns the frames on the device. `draw(True)` leaves them there, and `draw(False)` reads them back."""
        if self.enabled:
            try:
                return self._checked(draw, kind)
            except (RuntimeError, ValueError, TypeError, AssertionError) as error:
                self.disable(str(error) or repr(error))
        return upload(draw(False), self._device)

    def disable(self, reason: str) -> None:
        self.enabled = False
        reason = textwrap.shorten(reason, 160)
        print(f"habitat-sim's pictures go through the host, which is slower ({reason}).", file=sys.stderr)

    def _checked(self, draw: Callable[[bool], Tensor], kind: str) -> Tensor:
        frames = draw(True)
        if kind not in self._checked_kinds:
            expected = draw(False)
            if not torch.equal(frames.cpu(), expected):
                raise ValueError("those handed over on the GPU differ")
            # Blank frames would agree even upside down.
            if not torch.equal(expected, expected.flip(1)):
                self._checked_kinds.add(kind)
        return frames
