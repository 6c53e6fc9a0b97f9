import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from habitat_sdb.policies.layers.cpu_kernels import packed_lstm
from habitat_sdb.policies.layers.recurrence import run_packed


@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.sampled_from([run_packed, packed_lstm]))
def test_values_and_gradients_equal_pytorchs_packed_lstm(lengths, run):
    torch.manual_seed(0)
    lstm = torch.nn.LSTM(3, 4, batch_first=True, bidirectional=True)
    inputs = torch.randn(len(lengths), 7, 3, requires_grad=True)
    packed, (_, cells) = lstm(pack_padded_sequence(inputs, lengths, batch_first=True, enforce_sorted=False))
    expected = pad_packed_sequence(packed, batch_first=True, total_length=7)[0], cells
    ours = run(lstm, inputs, torch.arange(7) < torch.tensor(lengths)[:, None])
    torch.testing.assert_close(ours, expected)
    pulls = [torch.randn_like(tensor) for tensor in ours]
    torch.testing.assert_close(
        *(torch.autograd.grad(out, [inputs, *lstm.parameters()], pulls) for out in (ours, expected))
    )
