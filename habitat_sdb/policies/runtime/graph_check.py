"""Comparing a compiled function's outputs and gradients with the eager ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from habitat_sdb.common.tensors import full_precision, map_tensors, tensors_in, to_float32
from habitat_sdb.policies.layers.dropout import dropout_off

_TOLERANCE = 5e-3
_BF16_TOLERANCE = 5e-2
# Under bf16, a graph may be this many times as far from float32 as eager bf16 is.
_ROUNDING_FACTOR = 3
# A tensor that should be zero is held to this share of the largest one of its kind.
_FLOOR = 1e-2


class Mismatch(Exception):
    """A compiled graph does not give the eager result."""


def check_against_eager(eager: Callable, compiled: Callable, network: nn.Module, arguments: tuple) -> None:
    """Raises Mismatch if the two functions differ. It turns dropout off, and leaves the random generators alone."""
    like = tensors_in(arguments)[0]
    in_bf16 = torch.is_autocast_enabled(like.device.type)
    with torch.random.fork_rng([like.device] if like.is_cuda else []), dropout_off(network):
        found = outputs_and_gradients(compiled, network, arguments)
        rounded = exact = outputs_and_gradients(eager, network, arguments)
        if in_bf16:
            with full_precision(like):
                exact = outputs_and_gradients(eager, network, to_float32(arguments))
    for kind in exact:
        assert_agree(kind, found[kind], rounded[kind], exact[kind], _BF16_TOLERANCE if in_bf16 else _TOLERANCE)


def outputs_and_gradients(function: Callable, network: nn.Module, arguments: Any) -> dict[str, list[Tensor]]:
    """Returns a function's outputs, and the gradients of a fixed mixture of them for the weights and the inputs."""
    arguments = map_tensors(lambda t: t.detach().requires_grad_() if t.requires_grad else t, arguments)
    outputs = tensors_in(function(network, *arguments))
    gradients: list[Tensor] = []
    if torch.is_grad_enabled():
        terms = [
            (output.flatten().nan_to_num(0, 0, 0) * torch.arange(output.numel(), device=output.device).cos()).sum()
            for output in outputs
            if output.requires_grad
        ]
        sources = [tensor for tensor in (*network.parameters(), *tensors_in(arguments)) if tensor.requires_grad]
        with full_precision(outputs[0]):
            gradients += torch.autograd.grad(terms, sources, allow_unused=True, materialize_grads=True)
    return {"output": [output.detach() for output in outputs], "gradient": gradients}


def assert_agree(kind: str, found: list[Tensor], rounded: list[Tensor], exact: list[Tensor], tolerance: float) -> None:
    """Raises Mismatch unless `found` is as near to `exact` as its precision allows.

    `rounded` is the eager result in the precision of `found`. Whole numbers and infinities must be the same.
    """
    if not exact:
        return
    rows = torch.stack([_distances(*three) for three in zip(found, rounded, exact, strict=True)])
    differs, error, rounding, size = rows.cpu().unbind(1)
    floor = _FLOOR * (size.max() if kind == "gradient" else 1)
    wrong = (differs > 0) | (error > tolerance * (size + floor) + _ROUNDING_FACTOR * rounding)
    if wrong.any():
        first = int(wrong.nonzero()[0])
        raise Mismatch(f"its {kind} {first}, of shape {tuple(exact[first].shape)}, is not the eager one.")


def _distances(found: Tensor, rounded: Tensor, exact: Tensor) -> Tensor:
    differs = (found.isfinite() != rounded.isfinite() if found.is_floating_point() else found != rounded).any()
    found, rounded, exact = (values.float().nan_to_num(0, 0, 0) for values in (found, rounded, exact))
    return torch.stack([differs.float(), (found - exact).norm(), (rounded - exact).norm(), exact.norm()])
