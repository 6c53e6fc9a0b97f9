"""The shortcuts that a CPU takes where shapes follow the data. A GPU and a compiled graph take none of them.

Each is kept because `bench` is slower without it; docs/performance.md says by how much. Shapes: B episodes, N steps.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.common.shapes import is_static

SUMMED_FROM_ELEMENTS = 1 << 16
# Narrower models lose more to packing's extra operations than they save in arithmetic.
PACKED_FROM_WIDTH = 256
_ROWS_PER_PRODUCT = 1024
_DROPOUT_LEVELS = 2**16
# PyTorch multiplies with MKL, which leaves AVX-512 unused on AMD processors. oneDNN is twice as fast there.
_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"

_sums: ContextVar[dict[Tensor, tuple[Tensor, "_GradientSum"]] | None] = ContextVar("sums", default=None)


def takes_shortcuts(tensor: Tensor) -> bool:
    """Returns whether work on this tensor takes this file's shortcuts."""
    return not (is_static() or tensor.is_cuda)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `F.linear` of its arguments, by the quickest CPU kernel and without autograd."""
    if _ONEDNN and inputs.dtype == torch.float32 and inputs.numel():
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return F.linear(inputs, weight, bias)


class _GradientSum:
    """One weight's gradient, summed over its uses. Small uses are gathered, so that one product serves them all."""

    def __init__(self) -> None:
        self._total: Tensor | None = None
        self._waiting: list[tuple[Tensor, Tensor]] = []

    def add(self, inputs: Tensor, gradient: Tensor) -> None:
        if len(inputs) >= _ROWS_PER_PRODUCT // 2:
            self._add_product(inputs, gradient)
            return
        self._waiting.append((inputs, gradient))
        if sum(len(rows) for rows, _ in self._waiting) >= _ROWS_PER_PRODUCT:
            self._add_waiting()

    def take(self) -> Tensor | None:
        self._add_waiting()
        total = self._total
        self._total = None
        return total

    def _add_waiting(self) -> None:
        if self._waiting:
            self._add_product(*map(torch.cat, zip(*self._waiting, strict=True)))
            self._waiting = []

    def _add_product(self, inputs: Tensor, gradient: Tensor) -> None:
        part = _product(gradient.T, inputs.T)
        self._total = part if self._total is None else self._total.add_(part)


class _SumOverUses(torch.autograd.Function):
    """Hands a weight its summed gradient. Every use depends on this node's output, so its backward runs last."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, total: _GradientSum) -> Tensor:
        ctx.total = total
        return weight.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, None]:
        return ctx.total.take(), None


class _LinearUse(torch.autograd.Function):
    """One use of a linear layer, which adds its weight's gradient to a `_GradientSum`."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, bias: Tensor | None, dependency: Tensor, weight: Tensor, total: _GradientSum
    ) -> Tensor:
        ctx.save_for_backward(inputs, dependency, weight)
        ctx.total = total
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, dependency, weight = ctx.saved_tensors
        rows = gradient.reshape(-1, gradient.size(-1))
        ctx.total.add(inputs.detach().reshape(len(rows), -1), rows)
        wants_inputs, wants_bias = ctx.needs_input_grad[:2]
        to_inputs = _product(gradient, weight.T) if wants_inputs else None
        return to_inputs, rows.sum(0) if wants_bias else None, dependency, None, None


@contextmanager
def summed_gradients() -> Iterator[None]:
    """Goes around the forward pass of one loss, so that each weight's gradient grows in one buffer.

    Autograd would keep a whole weight-sized gradient for each step of a rollout, however few episodes are left.
    """
    token = _sums.set({})
    try:
        yield
    finally:
        _sums.reset(token)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `F.linear` of its arguments, taking the CPU's shortcuts for a large weight."""
    if weight.numel() < SUMMED_FROM_ELEMENTS or not takes_shortcuts(weight) or torch.is_autocast_enabled("cpu"):
        return F.linear(inputs, weight, bias)
    if not torch.is_grad_enabled():
        return _product(inputs, weight, bias)
    sums = _sums.get()
    if sums is None or not weight.requires_grad:
        return F.linear(inputs, weight, bias)
    if weight not in sums:
        total = _GradientSum()
        sums[weight] = _SumOverUses.apply(weight, total), total
    dependency, total = sums[weight]
    return _LinearUse.apply(inputs, bias, dependency, weight.detach(), total)


class Linear(nn.Linear):
    """An `nn.Linear` that multiplies with `linear`."""

    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)


def dropout_scale(values: Tensor, rate: float) -> Tensor:
    """Returns the factor by which dropout multiplies each value: 0, or the inverse of the share that is kept.

    PyTorch's CPU generator is serial and spends a whole draw on each element. This gets four from a quicker one.
    """
    dropped = round(rate * _DROPOUT_LEVELS)
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    draws = torch.from_numpy(generator.random_raw(-(-values.numel() // 4)).view(np.int16))
    kept = draws[: values.numel()].view(values.shape).ge_(dropped - _DROPOUT_LEVELS // 2)
    return kept.to(values.dtype).mul_(_DROPOUT_LEVELS / (_DROPOUT_LEVELS - dropped))


def lstm_update(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """Returns an LSTM's next hidden state and cell, from gates in PyTorch's order, so that it can use `linear`."""
    input_gate, forget_gate, cell_gate, output_gate = gates.chunk(4, -1)
    cell = torch.addcmul(forget_gate.sigmoid() * cell, input_gate.sigmoid(), cell_gate.tanh())
    return output_gate.sigmoid() * cell.tanh(), cell


def packed_lstm(lstm: nn.Module, inputs_BNH: Tensor, mask_BN: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a bidirectional LSTM's outputs and final cells, leaving out the padding.

    PyTorch's own packed LSTM takes time quadratic in the length to go backward on a CPU.
    """
    length_B, order_B = mask_BN.sum(1).sort(descending=True, stable=True)
    step, rank = mask_BN[order_B].T.nonzero().unbind(1)
    first = order_B[rank] * mask_BN.size(1)
    live = step.bincount().tolist()
    outputs = []
    cells = []
    # The backward direction is the forward one over each sequence reversed.
    for suffix, position in (("l0", first + step), ("l0_reverse", first + length_B[rank] - 1 - step)):
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        input_weight, hidden_weight, *biases = (lstm.get_parameter(f"{name}_{suffix}") for name in names)
        gates = linear(inputs_BNH.flatten(0, 1).index_select(0, position), input_weight, biases[0] + biases[1])
        hidden = cell = hidden_weight.new_zeros(live[0], hidden_weight.size(1))
        steps = []
        finished = []
        for step_gates, remaining in zip(gates.split(live), [*live[1:], 0], strict=True):
            hidden, cell = lstm_update(step_gates + linear(hidden, hidden_weight), cell)
            steps.append(hidden)
            if remaining < len(cell):
                finished.append(cell[remaining:])
                hidden = hidden[:remaining]
                cell = cell[:remaining]
        outputs.append(hidden.new_zeros(mask_BN.numel(), hidden.size(1)).index_copy(0, position, torch.cat(steps)))
        cells.append(torch.cat(finished[::-1])[order_B.argsort()])
    return torch.cat(outputs, 1).unflatten(0, mask_BN.shape), torch.stack(cells)
