"""Renders one batch of panoramas while the GPU encodes the batch before it."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def render_and_encode(
    batches: Sequence[T], render: Callable[[T], Tensor], encode: Callable[[Tensor], Tensor], device: torch.device
) -> Iterator[Tensor]:
    """Yields each batch's features, ready for use on the current stream. The host never waits.

    The encoder is what moves to a second stream, since only its input and output then cross between streams.
    Neither needs `record_stream`: views are held until this stream has waited for the encoder, and the encoder
    waits for this stream before it could reuse the memory of earlier features.
    """
    if device.type != "cuda" or len(batches) < 2:
        yield from (encode(render(batch)) for batch in batches)
        return
    rendering = torch.cuda.current_stream(device)
    encoding = _encoder_stream(device)
    views = render(batches[0])
    for following in range(1, len(batches) + 1):
        encoding.wait_stream(rendering)
        try:
            with torch.cuda.stream(encoding):
                features = encode(views)
            next_views = render(batches[following]) if following < len(batches) else views
        finally:
            rendering.wait_stream(encoding)
        views = next_views
        yield features


@cache
def _encoder_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns the device's one extra stream. More would waste memory, since PyTorch keeps a pool for each."""
    return torch.cuda.Stream(device)
