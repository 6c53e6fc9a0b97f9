"""Matrix products whose weights a rollout uses at every step.

Autograd builds a whole weight-sized gradient at each use and then adds it, however few episodes are left. On a CPU that
memory traffic rivals the arithmetic. Within `summed_gradients`, each weight's gradient grows in one buffer instead.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.common.shapes import is_static

SUMMED_FROM_ELEMENTS = 1 << 16
_ROWS_PER_PRODUCT, _FEW_ROWS, _LARGE_WEIGHT = 1024, 128, 1 << 19
# PyTorch multiplies with MKL, which leaves AVX-512 unused on AMD processors. oneDNN is twice as fast there.
_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"

_sums: ContextVar[dict[Tensor, tuple[Tensor, "_Sum"]] | None] = ContextVar("sums", default=None)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` in float32 on a CPU, without autograd."""
    if _ONEDNN and inputs.dtype == torch.float32 and inputs.numel():
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    rows = inputs.reshape(-1, inputs.size(-1))
    if len(rows) > _FEW_ROWS or weight.numel() < _LARGE_WEIGHT:
        return F.linear(inputs, weight, bias)
    # For few rows, MKL is quicker with the weight on the left, where it does not repack it.
    product = weight @ rows.T if bias is None else torch.addmm(bias[:, None], weight, rows.T)
    return product.T.reshape(*inputs.shape[:-1], -1).clone(memory_format=torch.contiguous_format)


class _Sum:
    """Uses of few rows wait for each other, so that one pass over the buffer serves them all."""

    def __init__(self) -> None:
        self._total: Tensor | None = None
        self._waiting: list[tuple[Tensor, Tensor]] = []
        self._rows = 0

    def add(self, inputs: Tensor, gradient: Tensor) -> None:
        self._waiting.append((inputs, gradient))
        self._rows += len(inputs)
        if self._rows >= _ROWS_PER_PRODUCT:
            self._multiply()

    def take(self) -> Tensor | None:
        if self._waiting:
            self._multiply()
        total, self._total = self._total, None
        return total

    def _multiply(self) -> None:
        inputs, gradient = (
            self._waiting[0] if len(self._waiting) == 1 else map(torch.cat, zip(*self._waiting, strict=True))
        )
        part = _product(gradient.T, inputs.T)
        self._total = part if self._total is None else self._total.add_(part)
        self._waiting, self._rows = [], 0


class _SumOverUses(torch.autograd.Function):
    """Every use of a weight depends on this one's output, so its backward runs after all of theirs."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, total: _Sum) -> Tensor:
        ctx.total = total
        return weight.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, None]:
        return ctx.total.take(), None


class _Use(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, bias: Tensor | None, ticket: Tensor, weight: Tensor, total: _Sum) -> Tensor:
        ctx.save_for_backward(inputs, ticket, weight)
        ctx.total = total
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, ticket, weight), rows = ctx.saved_tensors, gradient.reshape(-1, gradient.size(-1))
        ctx.total.add(inputs.detach().reshape(len(rows), -1), rows)
        wants_inputs, wants_bias = ctx.needs_input_grad[:2]
        to_inputs = _product(gradient, weight.T) if wants_inputs else None
        return to_inputs, rows.sum(0) if wants_bias else None, ticket, None, None


@contextmanager
def summed_gradients() -> Iterator[None]:
    """Around the forward pass of one loss."""
    token = _sums.set({})
    try:
        yield
    finally:
        _sums.reset(token)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if is_static() or weight.numel() < SUMMED_FROM_ELEMENTS or weight.is_cuda or torch.is_autocast_enabled("cpu"):
        return F.linear(inputs, weight, bias)
    if not torch.is_grad_enabled():
        return _product(inputs, weight, bias)
    if (sums := _sums.get()) is None or not weight.requires_grad:
        return F.linear(inputs, weight, bias)
    if weight not in sums:
        sums[weight] = _SumOverUses.apply(weight, total := _Sum()), total
    ticket, total = sums[weight]
    return _Use.apply(inputs, bias, ticket, weight.detach(), total)


class Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)
