"""A bidirectional LSTM that ignores padding. Shapes: B episodes, N steps, H width."""

import warnings

import torch
from torch import Tensor, nn

from habitat_sdb.common.tensors import full_precision
from habitat_sdb.policies.layers import cpu_kernels
from habitat_sdb.policies.layers.cpu_kernels import packed_lstm, takes_shortcuts

_SATURATING = 1e4


def run_packed(lstm: nn.Module, inputs_BNH: Tensor, mask_BN: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a bidirectional LSTM's outputs (zero in the padding) and final cells. Padding plays no part."""
    if takes_shortcuts(inputs_BNH) and lstm.get_parameter("weight_hh_l0").size(1) >= cpu_kernels.PACKED_FROM_WIDTH:
        return packed_lstm(lstm, inputs_BNH, mask_BN)
    return _run_padded(lstm, inputs_BNH, mask_BN)


def _run_padded(lstm: nn.Module, inputs_BNH: Tensor, mask_BN: Tensor) -> tuple[Tensor, Tensor]:
    """Runs the LSTM with no lengths on the host. One more input marks the padding, and holds the cell still there."""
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
