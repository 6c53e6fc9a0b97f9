"""Leaving padding out of a transformer's matrix products. Shapes: B episodes, N tokens, T real tokens, H width."""

import torch
from torch import Tensor

from habitat_sdb.policies.layers import cpu_kernels


def padding_bias(mask_BN: Tensor) -> Tensor:
    """What to add to attention scores so that padding is ignored, (B, 1, 1, N)."""
    return torch.where(mask_BN, 0.0, -torch.inf)[:, None, None]


class Packing:
    """Between (B, N, H) and the form that layers work on: the real tokens end to end or, if not tight, the same."""

    def __init__(self, mask_BN: Tensor, width: int) -> None:
        self.mask_BN = mask_BN
        self._bias: Tensor | None = None
        self._tight = width >= cpu_kernels.TIGHT_FROM_WIDTH and cpu_kernels.takes_shortcuts(mask_BN)
        if self._tight:
            self._real_T = mask_BN.flatten().nonzero()[:, 0]
            self._place_BN = (mask_BN.flatten().cumsum(0) - 1).clamp_min(0)

    @property
    def bias(self) -> Tensor:
        # cached_property takes a lock, which torch.compile cannot trace.
        if self._bias is None:
            self._bias = padding_bias(self.mask_BN)
        return self._bias

    def pack(self, tokens_BNH: Tensor) -> Tensor:
        return tokens_BNH.flatten(0, 1).index_select(0, self._real_T) if self._tight else tokens_BNH

    def unpack(self, tokens_TH: Tensor) -> Tensor:
        """Padding holds arbitrary finite values."""
        return tokens_TH.index_select(0, self._place_BN).unflatten(0, self.mask_BN.shape) if self._tight else tokens_TH
