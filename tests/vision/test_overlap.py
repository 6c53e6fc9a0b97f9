from contextlib import contextmanager

import pytest
import torch

from habitat_sdb.vision import overlap

GPU = torch.device("cuda", 0)


class Stream:
    """Keeps the set of work that is sure to have finished before whatever is queued next."""

    def __init__(self):
        self.finished = set()

    def wait_stream(self, other):
        self.finished |= other.finished


@pytest.fixture
def streams(monkeypatch):
    """The stack of current streams."""
    stack = [Stream()]

    @contextmanager
    def on(stream):
        stack.append(stream)
        try:
            yield
        finally:
            stack.pop()

    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stack[-1])
    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(overlap, "_encoder_stream", lambda device: Stream())
    return stack


def test_a_batch_renders_beside_the_last_ones_encoding_and_nothing_is_read_early(streams):
    before = {}

    def queue(work, batch):
        before[work, batch] = set(streams[-1].finished)
        streams[-1].finished.add((work, batch))
        return batch

    for batch in overlap.render_and_encode(range(3), lambda b: queue("render", b), lambda b: queue("encode", b), GPU):
        queue("use", batch)
    for batch in range(3):
        assert ("render", batch) in before["encode", batch] and ("encode", batch) in before["use", batch]
    for batch in (1, 2):
        assert ("encode", batch - 1) not in before["render", batch]
        assert ("render", batch) not in before["encode", batch - 1]
        # The encoder may reuse the memory of the features before.
        assert ("use", batch - 1) in before["encode", batch]


def test_views_are_not_freed_under_the_encoder_when_rendering_fails(streams):
    features = overlap.render_and_encode([1, 0], lambda b: 1 / b, lambda views: streams[-1].finished.add("encode"), GPU)
    with pytest.raises(ZeroDivisionError):
        next(features)
    assert "encode" in streams[0].finished
