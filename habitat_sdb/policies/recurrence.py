"""Recurrent layers whose backward pass does no work twice. Shapes: B episodes, N steps, H width."""

import warnings

import torch
from torch import Tensor, nn

from habitat_sdb.common.shapes import is_static
from habitat_sdb.common.tensors import full_precision
from habitat_sdb.policies.linear import linear

_SATURATING = 1e4


def lstm_update(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """The next hidden state and cell, from gates in PyTorch's order."""
    admit, keep, content, emit = gates.chunk(4, -1)
    cell = torch.addcmul(keep.sigmoid() * cell, admit.sigmoid(), content.tanh())
    return emit.sigmoid() * cell.tanh(), cell


def run_packed(lstm: nn.Module, inputs_BNH: Tensor, mask_BN: Tensor) -> tuple[Tensor, Tensor]:
    """A bidirectional LSTM's outputs (zero in the padding) and final cells, with padding playing no part."""
    if is_static() or inputs_BNH.is_cuda:
        return _run_padded(lstm, inputs_BNH, mask_BN)
    return _run_packed_on_cpu(lstm, inputs_BNH, mask_BN)


def _run_padded(lstm: nn.Module, inputs_BNH: Tensor, mask_BN: Tensor) -> tuple[Tensor, Tensor]:
    """Packing needs the lengths on the host. Here one more input marks the padding, and holds the cell still there."""
    mask_BN1 = mask_BN[..., None]
    marked_BNH = torch.cat([inputs_BNH.float(), ~mask_BN1], 2)
    width = lstm.get_parameter("weight_hh_l0").size(1)
    hold_G1 = marked_BNH.new_zeros(4 * width, 1)
    hold_G1[:width].fill_(-_SATURATING)  # shuts the input gate
    hold_G1[width : 2 * width].fill_(_SATURATING)  # opens the forget gate
    weights = [
        torch.cat([weight, hold_G1], 1) if name.startswith("weight_ih") else weight
        for name, weight in lstm.named_parameters()
    ]
    zeros = marked_BNH.new_zeros(2, len(mask_BN), width)
    # Autocast would run cuDNN in float16, whose gradients underflow without a loss scale.
    with full_precision(marked_BNH), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
        outputs_BNH, _, cells = torch.lstm(
            marked_BNH,
            [zeros, zeros],
            weights,
            has_biases=True,
            num_layers=1,
            dropout=0.0,
            train=torch.is_grad_enabled(),
            bidirectional=True,
            batch_first=True,
        )
    return outputs_BNH * mask_BN1, cells


def _run_packed_on_cpu(lstm: nn.Module, inputs_BNH: Tensor, mask_BN: Tensor) -> tuple[Tensor, Tensor]:
    """PyTorch's own packed LSTM takes time quadratic in the length to go backward on a CPU."""
    length_B, order_B = mask_BN.sum(1).sort(descending=True, stable=True)
    step, rank = mask_BN[order_B].T.nonzero().unbind(1)
    first, live = order_B[rank] * mask_BN.size(1), step.bincount().tolist()
    outputs, cells = [], []
    # The backward direction is the forward one over each sequence reversed.
    for suffix, place in (("l0", first + step), ("l0_reverse", first + length_B[rank] - 1 - step)):
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        input_weight, hidden_weight, *biases = (lstm.get_parameter(f"{name}_{suffix}") for name in names)
        gates = linear(inputs_BNH.flatten(0, 1).index_select(0, place), input_weight, biases[0] + biases[1])
        hidden = cell = hidden_weight.new_zeros(live[0], hidden_weight.size(1))
        steps, finished = [], []
        for step_gates, remaining in zip(gates.split(live), [*live[1:], 0], strict=True):
            hidden, cell = lstm_update(step_gates + linear(hidden, hidden_weight), cell)
            steps.append(hidden)
            if remaining < len(cell):
                finished.append(cell[remaining:])
                hidden, cell = hidden[:remaining], cell[:remaining]
        outputs.append(hidden.new_zeros(mask_BN.numel(), hidden.size(1)).index_copy(0, place, torch.cat(steps)))
        cells.append(torch.cat(finished[::-1])[order_B.argsort()])
    return torch.cat(outputs, 1).unflatten(0, mask_BN.shape), torch.stack(cells)
