"""Static shapes: a mode in which no tensor's size depends on its values.

A CPU is quickest when padding is cut away. Cutting makes the host wait for a GPU, and gives a compiler a new shape at
every step, so there the same code pads to a few fixed sizes.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

# A plain global, since torch.compile can guard on one but cannot read a ContextVar.
_headroom = 0


@contextmanager
def static_shapes(headroom: int = 1) -> Iterator[None]:
    """Makes shapes static within the block or, with a `headroom` of 0, lets them follow the data.

    Growing state, such as a graph map, gets `headroom` times its usual room.
    """
    global _headroom
    before = _headroom
    _headroom = headroom
    try:
        yield
    finally:
        _headroom = before


def is_static() -> bool:
    return _headroom > 0


def room_for(usual: int) -> int:
    """Returns the size at which growing state starts: all that it may need or, if shapes follow the data, 0."""
    return usual * _headroom


def largest(count: Tensor, limit: int) -> int:
    """Returns the largest count or, with static shapes, the most that it could be."""
    return limit if is_static() else int(count.max())


def where_true(mask: Tensor, values: Tensor) -> Tensor:
    """Returns `values[mask]` or, with static shapes, all the values in that form, for the caller to weight."""
    return values.flatten(0, mask.dim() - 1) if is_static() else values[mask]


def bucket(size: int, buckets: Sequence[int], limit: int) -> int:
    """Returns the first bucket that holds `size`, and at most `limit`."""
    return min(next((held for held in buckets if held >= size), limit), limit)
