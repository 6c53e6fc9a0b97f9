"""Leaving padding out of a transformer's matrix products. Shapes: B episodes, N tokens, T real tokens, H width."""

import torch
from torch import Tensor

from habitat_sdb.policies.layers import cpu_kernels


def padding_bias(mask_BN: Tensor) -> Tensor:
    """Returns what to add to attention scores so that padding is ignored, (B, 1, 1, N)."""
    return torch.where(mask_BN, 0.0, -torch.inf)[:, None, None]


class Packing:
    """Converts between padded tokens, (B, N, H), and the real tokens end to end, (T, H).

    Where that would not pay, as on a GPU or in a narrow model, both forms are the padded one.
    """

    def __init__(self, mask_BN: Tensor, width: int) -> None:
        self.mask_BN = mask_BN
        self._bias: Tensor | None = None
        self._packs = width >= cpu_kernels.PACKED_FROM_WIDTH and cpu_kernels.takes_shortcuts(mask_BN)
        if self._packs:
            self._real_T = mask_BN.flatten().nonzero()[:, 0]
            self._row_BN = (mask_BN.flatten().cumsum(0) - 1).clamp_min(0)

    @property
    def bias(self) -> Tensor:
        """The `padding_bias` of these tokens."""
        # cached_property takes a lock, which torch.compile cannot trace.
        if self._bias is None:
            self._bias = padding_bias(self.mask_BN)
        return self._bias

    def pack(self, tokens_BNH: Tensor) -> Tensor:
        """Returns the tokens in the form that the layers work on."""
        return tokens_BNH.flatten(0, 1).index_select(0, self._real_T) if self._packs else tokens_BNH

    def unpack(self, tokens_TH: Tensor) -> Tensor:
        """Returns the tokens as (B, N, H). The padding holds arbitrary finite values."""
        return tokens_TH.index_select(0, self._row_BN).unflatten(0, self.mask_BN.shape) if self._packs else tokens_TH
