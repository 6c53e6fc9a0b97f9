"""Dropout that is quick on a CPU, and switching dropout off without leaving training mode."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_LEVELS = 2**16


class Dropout(nn.Dropout):
    """PyTorch's CPU generator is serial and spends a whole draw on each element; this gets four from a draw."""

    def forward(self, values: Tensor) -> Tensor:
        if not (self.training and self.p):
            return values
        if values.is_cuda:
            return super().forward(values)
        dropped = round(self.p * _LEVELS)
        draws = torch.empty(-(-values.numel() // 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
        kept = draws[: values.numel()].view(values.shape).ge_(dropped - _LEVELS // 2)
        scale = kept.to(values.dtype).mul_(_LEVELS / (_LEVELS - dropped))
        return values * scale if values.requires_grad else scale.mul_(values)


class FeatureDropout(Dropout):
    """Dropout on raw image features, which environmental dropout replaces."""


@contextmanager
def dropout_off(network: nn.Module, kind: type[nn.Dropout] = nn.Dropout) -> Iterator[None]:
    """Evaluation mode would also change SDB's selection, and cuDNN refuses to differentiate an LSTM in it."""
    rates = {module: module.p for module in network.modules() if isinstance(module, kind)}
    for module in rates:
        module.p = 0.0
    try:
        yield
    finally:
        for module, rate in rates.items():
            module.p = rate
