"""Running a model's pure functions through torch.compile, once each graph has given the eager result."""

import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from tqdm import tqdm

from habitat_sdb.common import distributed
from habitat_sdb.common.shapes import is_static, room_for
from habitat_sdb.common.tensors import map_tensors, tensors_in
from habitat_sdb.policies.runtime.graph_check import check_against_eager

T = TypeVar("T")

# A CUDA graph's first call warms up, its second records, and only its third is what every later one will be.
_CHECKED_CALLS = 3
# Dynamo counts a function's graphs over the whole process, which may hold many models in turn.
_GRAPHS_PER_FUNCTION = 256
_MESSAGE_LENGTH = 300


class Compiler:
    """Compiles one model's functions. Until it is enabled, and after a failure, it calls them as they are."""

    backend = "inductor"

    def __init__(self) -> None:
        self.enabled = False
        self.say: Callable[[str], None] = _say
        self.failure: str | None = None
        self.headroom = 1  # for `static_shapes`; it doubles when a history outgrows its room
        self.checks = Counter[tuple]()  # how often each compiled shape has been checked
        self._compiled: dict[Callable, Callable] = {}
        self._awaits_backward = False
        self._paused = False

    def enable(self, wanted: bool | None, device: torch.device, repays: bool) -> None:
        """Applies the `compile` setting, `wanted`. None compiles on a GPU, for work that is long enough to repay it."""
        self.enabled |= (device.type == "cuda" and repays) if wanted is None else wanted

    def finish_backward(self) -> None:
        """Says that no earlier output waits for its backward pass, so CUDA graphs may reuse their memory."""
        self._awaits_backward = False

    @contextmanager
    def paused(self, pause: bool = True) -> Iterator[None]:
        """Within the block, functions run eagerly. It is for shapes that are too rare to repay compiling."""
        before = self._paused
        self._paused = pause
        try:
            yield
        finally:
            self._paused = before

    def __call__(self, function: Callable[..., T], network: nn.Module, *arguments: Any) -> T:
        """Returns `function(network, *arguments)`, which must change none of its inputs.

        Only static shapes are compiled.
        """
        if not (self.enabled and is_static()) or self.failure or self._paused:
            return function(network, *arguments)
        arguments = _canonical(arguments)
        compiled = partial(self._checked_call, function, network, arguments)
        return self.or_eagerly(function.__name__, compiled, partial(function, network, *arguments))

    def or_eagerly(self, name: str, compiled: Callable[[], T], eager: Callable[[], T]) -> T:
        """Returns `compiled()`. If that raises, it says so once, and this and all later work is done eagerly."""
        if not self.enabled or self.failure:
            return compiled()
        try:
            return compiled()
        except Exception as error:
            reason = str(error).partition("Set TORCHDYNAMO_VERBOSE")[0]
            self.failure = f"{type(error).__name__}: {' '.join(reason.split())[:_MESSAGE_LENGTH]}"
            out_of_memory = isinstance(error, torch.OutOfMemoryError)
        if out_of_memory and not self._awaits_backward:
            torch.compiler.reset()  # frees the CUDA graphs' memory
        # A mistake that has nothing to do with compiling is raised here, as itself.
        result = eager()
        # Only the first rank has a log, but any rank's graph may fail.
        say = self.say if distributed.is_main() else partial(tqdm.write, file=sys.stderr)
        say(f"The compiled {name} failed, so this run goes on eagerly, as with compile=false. {self.failure}")
        return result

    def _checked_call(self, function: Callable[..., T], network: nn.Module, arguments: tuple) -> T:
        tensors = tensors_in(arguments)
        shape = (
            function.__name__,
            network.training,
            torch.is_grad_enabled(),
            room_for(1),
            *(argument for argument in arguments if not isinstance(argument, tuple | Tensor)),
            *((tensor.shape, tensor.dtype) for tensor in tensors),
        )
        if self.checks[shape] == _CHECKED_CALLS:
            with suppress(RuntimeError):
                return self._call_known_graph(function, network, arguments)
            # Dynamo tells apart more than `shape` does. Its new graph is checked too, and a real failure recurs.
            self.checks[shape] = 0
        self.checks[shape] += 1
        start = time.perf_counter()
        if self.checks[shape] == 1:
            self.say(f"Compiling graph {len(self.checks)}, {function.__name__}...")
        with _compile_settings():
            check_against_eager(function, partial(self._call, function), network, arguments)
        if self.checks[shape] == 1:
            self.say(f"Compiled and checked it in {time.perf_counter() - start:.1f} s.")
        return self._call_known_graph(function, network, arguments)

    def _call_known_graph(self, function: Callable[..., T], network: nn.Module, arguments: tuple) -> T:
        with torch.compiler.set_stance("fail_on_recompile"):
            result = self._call(function, network, *arguments)
        self._awaits_backward |= torch.is_grad_enabled()
        return result

    def _call(self, function: Callable[..., T], network: nn.Module, *arguments: Any) -> T:
        inputs = tensors_in(arguments)
        if function not in self._compiled:
            mode = "reduce-overhead" if inputs[0].is_cuda and self.backend == "inductor" else None
            self._compiled[function] = torch.compile(
                function, fullgraph=True, dynamic=False, backend=self.backend, mode=mode
            )
        if not self._awaits_backward:
            torch.compiler.cudagraph_mark_step_begin()
        result = self._compiled[function](network, *arguments)
        return result if torch.is_grad_enabled() else _copied(result, inputs)


@contextmanager
def _compile_settings() -> Iterator[None]:
    import torch._functorch.config

    # By default a backward graph is built as if it ran under the forward pass's autocast. Ours runs outside it.
    with (
        torch._dynamo.config.patch(recompile_limit=_GRAPHS_PER_FUNCTION),
        torch._functorch.config.patch(backward_pass_autocast="off"),
    ):
        yield


def _canonical(arguments: T) -> T:
    """Makes every tensor contiguous and distinct, since Dynamo compiles again for other strides or other aliases."""
    seen: set[int] = set()

    def contiguous_and_distinct(tensor: Tensor) -> Tensor:
        repeated = id(tensor) in seen
        seen.add(id(tensor))
        return tensor.clone(memory_format=torch.contiguous_format) if repeated else tensor.contiguous()

    return map_tensors(contiguous_and_distinct, arguments)


def _say(message: str) -> None:
    if distributed.is_main():
        tqdm.write(message, sys.stderr)


def _copied(outputs: T, inputs: list[Tensor]) -> T:
    """Returns copies of a CUDA graph's outputs, which its next run overwrites. Each dtype takes one launch."""
    unchanged = set(map(id, inputs))
    copies: defaultdict[torch.dtype, list[Tensor]] = defaultdict(list)
    sources: defaultdict[torch.dtype, list[Tensor]] = defaultdict(list)

    def copy_of(source: Tensor) -> Tensor:
        if id(source) in unchanged:
            return source
        sources[source.dtype].append(source)
        copies[source.dtype].append(source.new_empty(source.shape))
        return copies[source.dtype][-1]

    outputs = map_tensors(copy_of, outputs)
    for dtype in sources:
        torch._foreach_copy_(copies[dtype], sources[dtype])
    return outputs
