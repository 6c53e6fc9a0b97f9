"""A simulated GPU, which computes on the CPU and counts what a real one would launch and wait for.

It holds the code to CUDA's rules on devices and to its autocast lists, as PyTorch's docs give them. It runs no kernel.
"""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
import torch._dynamo  # Loaded before it could see a GPU.
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

GPU = torch.device("cuda", 0)
_TO_HALF = {"linear", "matmul", "__matmul__", "bmm", "mm", "addmm", "baddbmm", "einsum", "conv2d", "lstm_cell"}
_TO_HALF |= {"gru_cell", "scaled_dot_product_attention"}
_TO_FLOAT = {"softmax", "log_softmax", "layer_norm", "sum", "cumsum", "prod", "exp", "log", "log1p", "pow", "__pow__"}
_TO_FLOAT |= {"rsqrt", "reciprocal", "__rtruediv__", "norm", "normalize", "softplus", "cosine_similarity", "cdist"}
_TO_FLOAT |= {"cross_entropy", "nll_loss", "kl_div", "mse_loss", "binary_cross_entropy_with_logits", "__rpow__"}
_TO_WIDEST = {"addcmul", "addcdiv", "atan2", "cross", "dot", "index_put", "scatter_add", "grid_sample"}
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "bincount", "_unique2", "equal"}
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh", "detach"}
_NO_KERNEL |= {"scalar_tensor", "_local_scalar_dense"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAKE_CPU_LENGTHS = {"_pack_padded_sequence", "_pad_packed_sequence", "lstm"}

# By the line of ours at which the host would stand still, and by operation.
waits = Counter[str]()
launches = Counter[str]()
_thread = threading.local()


def on_gpu(tensor: Tensor) -> bool:
    """Returns whether a tensor is on the simulated GPU."""
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def placed(tensor: Tensor, gpu: bool = True) -> Tensor:
    """Marks a tensor's storage as on the GPU or off it, and returns the tensor."""
    tensor.untyped_storage().on_gpu = gpu  # type: ignore[attr-defined]
    return tensor


def tensors_in(tree: Any) -> list[Tensor]:
    """Returns the tensors in nested containers."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def wait() -> None:
    """Counts a wait of the host, under the line of this package that caused it."""
    frame: FrameType | None = sys._getframe()
    while frame and ("habitat_sdb" not in frame.f_code.co_filename or frame.f_code.co_filename == __file__):
        frame = frame.f_back
    waits[f"{frame.f_code.co_filename.rpartition('habitat_sdb/')[2]}:{frame.f_lineno}" if frame else ""] += 1


def _launch(name: str) -> None:
    if not getattr(_thread, "in_graph", False):
        launches[name] += 1


class Placement(TorchDispatchMode):
    """Counts launches, and refuses mixed devices. It lies below autograd, so that gradients follow their inputs."""

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = op.overloadpacket.__name__
        inputs = tensors_in((args, kwargs))
        # Within an operation, PyTorch makes new tensors where the operands are.
        if not (any(map(on_gpu, inputs)) if inputs else getattr(_thread, "given_gpu", False)):
            return op(*args, **kwargs or {})
        if not op.is_view and name not in _NO_KERNEL:
            _launch(name)
        if name == "copy_":
            return op(*args, **kwargs or {})
        indices = tensors_in(args[1]) if name in _INDEXING else []
        checked = [t for t in inputs if not any(t is index for index in indices)]
        if name not in _TAKE_CPU_LENGTHS and any(t.dim() and not on_gpu(t) for t in checked):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
        if name in _WAITING or any(index.dtype == torch.bool or not on_gpu(index) for index in indices):
            wait()
        return tree_map_only(Tensor, placed, op(*args, **kwargs or {}))


class Interface(TorchFunctionMode):
    """Answers questions about a tensor's device, and carries out transfers and autocast."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = getattr(function, "__name__", "")
        kwargs = dict(kwargs or {})
        if name == "__get__" and function.__self__.__name__ in ("device", "is_cuda", "is_cpu") and on_gpu(args[0]):
            return {"device": GPU, "is_cuda": True, "is_cpu": False}[function.__self__.__name__]
        if name in ("numpy", "__array__") and on_gpu(args[0]):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name == "tolist" and on_gpu(args[0]):
            wait()
        if name == "pin_memory":
            if on_gpu(args[0]):
                raise RuntimeError("Only CPU tensors can be pinned.")
            return args[0].clone()
        kwargs.pop("pin_memory", None)
        if name == "record_stream":
            return None
        if name in ("to", "cpu", "cuda"):
            return self._moved(args[0], *(args[1:] if name == "to" else [name]), **kwargs)
        if kwargs.get("device") is not None or name in ("new_tensor", "as_tensor"):
            device = kwargs.pop("device", None)
            gpu = torch.device(device).type == "cuda" if device else isinstance(args[0], Tensor) and on_gpu(args[0])
            if device and torch.device(device).type == "meta":
                return function(*args, device=device, **kwargs)
            return self._across(function(*args, **kwargs), gpu, blocks="tensor" in name)
        if name in ("_pack_padded_sequence", "_pad_packed_sequence"):
            values, lengths = function(*args, **kwargs)
            return placed(values), placed(lengths, False)
        if torch.is_autocast_enabled("cuda") and name in _TO_HALF | _TO_FLOAT | _TO_WIDEST:
            args, kwargs = self._autocast(name, (args, kwargs))
        _thread.given_gpu = name not in ("__getitem__", "__setitem__") and any(map(on_gpu, tensors_in(args)))
        try:
            return function(*args, **kwargs)
        finally:
            _thread.given_gpu = False

    def _autocast(self, name: str, tree: Any) -> Any:
        cast = [t for t in tensors_in(tree) if on_gpu(t) and t.dtype in (torch.float32, torch.bfloat16)]
        half = name in _TO_HALF or (name in _TO_WIDEST and all(t.dtype == torch.bfloat16 for t in cast))
        kind = torch.bfloat16 if half else torch.float32
        return tree_map_only(Tensor, lambda t: t.to(kind) if any(t is other for other in cast) else t, tree)

    def _moved(
        self, tensor: Tensor, *args: Any, copy: bool = False, memory_format: Any = torch.preserve_format, **kwargs: Any
    ) -> Tensor:
        if args and isinstance(args[0], Tensor):
            args = (GPU if on_gpu(args[0]) else "cpu", args[0].dtype)
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        changed = tensor.to(dtype or tensor.dtype, copy=copy, memory_format=memory_format)  # type: ignore[call-overload]
        return changed if device is None else self._across(changed, device.type == "cuda", blocks=not non_blocking)

    def _across(self, tensor: Tensor, gpu: bool, blocks: bool) -> Tensor:
        if on_gpu(tensor) == gpu:
            return tensor
        if blocks:
            wait()
        if gpu:
            _launch("to the GPU")
        return _Transfer.apply(tensor, gpu) if tensor.requires_grad else placed(tensor.clone(), gpu)


class _Stream:
    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device

    def wait_stream(self, other: "_Stream") -> None:
        """Everything has already run."""


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gpu: bool) -> Tensor:
        ctx.gpu = gpu
        return placed(tensor.clone(), gpu)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return placed(gradient.clone(), not ctx.gpu), None


@contextmanager
def _one_launch() -> Iterator[None]:
    _launch("graph")
    _thread.in_graph = True
    try:
        yield
    finally:
        _thread.in_graph = False


class _Graph(torch.autograd.Function):
    """Makes the backward pass through some finished outputs count as one launch."""

    @staticmethod
    def forward(ctx: Any, outputs: list[Tensor], leaves: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.outputs = outputs
        ctx.leaves = leaves
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        used = [pair for pair in zip(ctx.outputs, gradients, strict=True) if pair[1] is not None]
        outputs, given = zip(*used, strict=True)
        with _one_launch():
            found = torch.autograd.grad(outputs, ctx.leaves, given, allow_unused=True)
            # Inductor lays each gradient out as its weight is.
            return None, None, *(None if gradient is None else gradient.contiguous().clone() for gradient in found)


def _as_graph(function: Callable, **options: Any) -> Callable:
    """Stands in for torch.compile. The function runs as it is, and any wait inside it still counts."""

    def call(network: nn.Module, *arguments: Any) -> Any:
        sources = [tensor for tensor in tensors_in(arguments) if tensor.requires_grad]
        arguments = tree_map_only(Tensor, lambda t: t.detach().requires_grad_() if t.requires_grad else t, arguments)
        leaves = [tensor for tensor in tensors_in(arguments) if tensor.requires_grad]
        with _one_launch():
            result = function(network, *arguments)
        if not torch.is_grad_enabled():
            return result
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
        joined = iter(_Graph.apply(outputs, [*leaves, *weights], *sources, *weights))
        return tree_map_only(Tensor, lambda t: next(joined) if t.requires_grad else t, result)

    return call


@contextmanager
def simulated_gpu() -> Iterator[None]:
    """Within the block, this thread sees one GPU. The counters start from zero."""
    # What each of these functions of torch.cuda returns.
    answers: dict[str, Any] = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "is_bf16_supported": True,
        "mem_get_info": (2**33, 2**33),
        "get_device_name": "simulated",
        "is_current_stream_capturing": False,
        "get_rng_state": None,
        "set_rng_state": None,
        "current_stream": _Stream(),
        "stream": nullcontext(),
    }
    patches: list[tuple[Any, str, Any]] = [
        *((torch.cuda, name, lambda *args, answer=answer, **kwargs: answer) for name, answer in answers.items()),
        (torch.cuda, "Stream", _Stream),
        (torch.cuda, "synchronize", lambda device=None: wait()),
        (torch.cuda, "default_generators", (torch.default_generator,)),
        (torch.accelerator, "current_accelerator", lambda check_available=False: None),
        (nn.RNNBase, "flatten_parameters", lambda self: None),
        (torch, "compile", _as_graph),
    ]
    waits.clear()
    launches.clear()
    with ExitStack() as held:
        for owner, name, replacement in patches:
            held.enter_context(patch.object(owner, name, replacement))
        with Interface(), Placement():
            yield
