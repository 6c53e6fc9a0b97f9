"""A counter-based random generator: an episode's draws depend on its seed alone, never on its batch."""

import math
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

ACTION_STREAM, SLOT_STREAM, NOISE_STREAM, LOOK_STREAM, SHAKE_STREAM, MASK_STREAM = range(6)
_MASK_32 = 0xFFFFFFFF


def seeds_from_texts(texts: Sequence[str], seed: int) -> Tensor:
    """Returns a seed for each instruction, which is all that a habitat.Agent knows of its episode."""
    return torch.tensor([zlib.crc32(text.encode(), seed) for text in texts])


def _scramble(bits: Tensor) -> Tensor:
    """Returns a 32-bit avalanche hash. The multiplier is small enough never to overflow int64."""
    for _ in range(2):
        bits = (bits ^ bits >> 16) * 0x45D9F3B & _MASK_32
    return bits ^ bits >> 16


def uniform(seed_B: Tensor, step: Tensor | int, stream: int, shape: tuple[int, ...] = ()) -> Tensor:
    """Returns (B, *shape) numbers inside (0, 1). Growing the first dimension of `shape` only appends to them."""
    key_B = _scramble(_scramble(seed_B & _MASK_32) ^ (step * 8 + stream))
    counter = _scramble(torch.arange(1, math.prod(shape) + 1, device=seed_B.device))
    bits = _scramble(key_B[:, None] ^ counter) >> 9
    return ((bits + 0.5) / 2**23).view(len(seed_B), *shape)


def sample_actions(logits_BA: Tensor, seed_B: Tensor, step: Tensor | int) -> Tensor:
    """Draws each episode's action from the softmax of its logits."""
    gumbel_BA = -torch.log(-torch.log(uniform(seed_B, step, ACTION_STREAM, logits_BA.shape[1:])))
    return (logits_BA.detach() + gumbel_BA).argmax(1)
