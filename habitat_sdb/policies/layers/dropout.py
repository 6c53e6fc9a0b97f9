"""Dropout that can be switched off without leaving training mode, also within a compiled graph."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from habitat_sdb.policies.layers.cpu_kernels import dropout_scale, takes_shortcuts

# A plain global, which torch.compile can follow.
_suspended = False


class Dropout(nn.Dropout):
    """An `nn.Dropout` that is quick on a CPU, and whose rate a compiled graph reads afresh at each call."""

    rate: Tensor

    def __init__(self, p: float) -> None:
        super().__init__(p)
        self._ever_drops = p > 0
        # A compiled graph reads the rate from here, so that `dropout_off` needs no second graph.
        self.register_buffer("rate", torch.tensor(p, dtype=torch.float32), persistent=False)

    @property
    def active(self) -> bool:
        """Whether a call now would drop anything."""
        drops = self._ever_drops if torch.compiler.is_compiling() else self.p > 0
        return drops and self.training and not _suspended

    def forward(self, values: Tensor) -> Tensor:
        if not self.active:
            return values
        if torch.compiler.is_compiling():
            kept = torch.rand_like(values, dtype=torch.float32) >= self.rate
            return values * kept / (1 - self.rate)
        if not takes_shortcuts(values):
            return super().forward(values)
        scale = dropout_scale(values, self.p)
        return values * scale if values.requires_grad else scale.mul_(values)

    def add_to(self, residual: Tensor, values: Tensor) -> Tensor:
        """Returns `residual + self(values)`, in one pass."""
        if not (self.active and takes_shortcuts(values)):
            return residual + self(values)
        return torch.addcmul(residual, values, dropout_scale(values, self.p))


class FeatureDropout(Dropout):
    """Dropout on raw image features, which environmental dropout replaces."""


@contextmanager
def dropout_suspended() -> Iterator[None]:
    """Switches off every `Dropout` of ours. Unlike `eval()` it changes no module, so a compiled graph may hold it."""
    global _suspended
    before = _suspended
    _suspended = True
    try:
        yield
    finally:
        _suspended = before


@contextmanager
def dropout_off(network: nn.Module, kind: type[nn.Dropout] = nn.Dropout) -> Iterator[None]:
    """Sets the rate of the network's dropout layers of this kind to 0 within the block.

    Evaluation mode would also change SDB's selection, and cuDNN refuses to differentiate an LSTM in it.
    """
    rates = {module: module.p for module in network.modules() if isinstance(module, kind) and module.p}
    _set_rates(dict.fromkeys(rates, 0.0))
    try:
        yield
    finally:
        _set_rates(rates)


def _set_rates(rates: Mapping[nn.Dropout, float]) -> None:
    for module, rate in rates.items():
        module.p = rate
        if isinstance(module, Dropout):
            module.rate.fill_(rate)
