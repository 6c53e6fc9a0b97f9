"""The simulated GPU of `bench launches`, with the CPU's rasteriser in the place of CUDA's."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from habitat_sdb.bench.simulated_gpu import GPU, Interface, Placement, on_gpu, placed, simulated_gpu, tensors_in, waits
from habitat_sdb.policies import trainable_encoder
from habitat_sdb.vision.raster import cpu, factory
from habitat_sdb.vision.sources import scene_lru

__all__ = ["GPU", "pretend_gpu"]


class Loader(ThreadPoolExecutor):
    """Modes belong to a thread, and scenes load on another."""

    def submit(self, load):
        def pretending():
            with Interface(), Placement():
                return load()

        return super().submit(pretending)


def as_kernel(function):
    """The CPU's rasteriser in the place of CUDA's, on tensors that must be on the GPU."""

    def run(*args):
        assert all(map(on_gpu, tensors_in(args)))
        with torch._C.DisableTorchFunction():
            return placed(function(*args))

    return run


@contextmanager
def pretend_gpu(monkeypatch):
    driver = SimpleNamespace(**{name: as_kernel(getattr(cpu, name)) for name in ("draw", "resample", "look_up")})
    monkeypatch.setattr(factory, "_cuda_driver", lambda device: driver)
    monkeypatch.setattr(scene_lru, "ThreadPoolExecutor", Loader)
    # The backward pass would work the encoder out again beyond the reach of this autocast.
    monkeypatch.setattr(trainable_encoder, "checkpoint", lambda function, pixels, use_reentrant: function(pixels))
    with simulated_gpu():
        yield waits
