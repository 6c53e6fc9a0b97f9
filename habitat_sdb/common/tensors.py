"""Small tensor helpers. Shapes: B episodes, N items, H width."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from habitat_sdb.common.errors import UserError

T = TypeVar("T")


def resolve_device(name: str) -> torch.device:
    """Returns the device that the `device` setting names. "auto" is CUDA if PyTorch sees it."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cpu":
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f"device={name}, but PyTorch sees {torch.cuda.device_count()} GPUs. Use device=auto.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def synchronize(device: torch.device) -> None:
    """Waits until a GPU has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def full_precision(like: Tensor) -> AbstractContextManager:
    """Turns autocast off, for sums whose small differences bf16 would lose."""
    return (
        torch.autocast(like.device.type, enabled=False)
        if torch.is_autocast_enabled(like.device.type)
        else nullcontext()
    )


def map_tensors(function: Callable[[Tensor], Tensor], tree: T) -> T:
    """Applies `function` to every tensor in nested tuples, named tuples and dicts."""
    mapped: Any = tree
    if isinstance(tree, Tensor):
        mapped = function(tree)
    elif isinstance(tree, dict):
        mapped = {key: map_tensors(function, value) for key, value in tree.items()}
    elif isinstance(tree, tuple):
        mapped = getattr(tree, "_make", tuple)([map_tensors(function, item) for item in tree])
    return mapped


def zip_tensors(function: Callable[[Tensor, Tensor], Tensor], first: T, second: Any) -> T:
    """Applies `function` to each pair of tensors in two trees of the same form."""
    zipped: Any = first
    if isinstance(first, Tensor):
        zipped = function(first, second)
    elif isinstance(first, dict):
        zipped = {key: zip_tensors(function, value, second[key]) for key, value in first.items()}
    elif isinstance(first, tuple):
        zipped = getattr(first, "_make", tuple)(
            zip_tensors(function, *pair) for pair in zip(first, second, strict=True)
        )
    return zipped


def tensors_in(tree: Any) -> list[Tensor]:
    """Returns the tensors in nested tuples, named tuples and dicts."""
    found: list[Tensor] = []
    map_tensors(lambda tensor: found.append(tensor) or tensor, tree)  # type: ignore[func-returns-value]
    return found


def concatenate(trees: Sequence[T], padding: Mapping[str, float] = {}, name: str = "") -> T:
    """Joins trees of one form along the first dimension. Others are padded with 0, or by the field's name."""
    first: Any = trees[0]
    joined: Any = first
    if isinstance(first, Tensor):
        joined = _join(list(trees), padding.get(name, 0))
    elif isinstance(first, dict):
        joined = {key: concatenate([tree[key] for tree in trees], padding, key) for key in first}  # type: ignore[index]
    elif isinstance(first, tuple):
        fields = zip(getattr(first, "_fields", [name] * len(first)), zip(*trees, strict=True), strict=True)
        joined = getattr(first, "_make", tuple)([concatenate(parts, padding, field) for field, parts in fields])
    return joined


def _join(parts: list[Any], padding: float) -> Tensor:
    if all(part.shape[1:] == parts[0].shape[1:] for part in parts):
        return torch.cat(parts)
    sizes = list(zip(*(part.shape for part in parts), strict=True))
    joined = parts[0].new_full((sum(sizes[0]), *map(max, sizes[1:])), padding)
    start = 0
    for part in parts:
        joined[(slice(start, start + len(part)), *map(slice, part.shape[1:]))] = part
        start += len(part)
    return joined


def to_host(tree: T, device: torch.device) -> T:
    """Copies every tensor from `device` to the CPU, with one wait in all."""
    copied = map_tensors(lambda tensor: tensor.detach().to("cpu", non_blocking=True), tree)
    synchronize(device)
    return copied


def to_float32(tree: T) -> T:
    """Widens whatever autocast left in bf16."""
    return map_tensors(lambda tensor: tensor.float() if tensor.dtype == torch.bfloat16 else tensor, tree)


def select_rows(tree: T, rows: Tensor) -> T:
    """Returns the tree with only these rows of each tensor."""
    return map_tensors(lambda tensor: tensor.index_select(0, rows), tree)


def pick(values_BN: Tensor, index_B: Tensor) -> Tensor:
    """Returns each episode's item at its own index. Any further dimensions are kept."""
    return values_BN[torch.arange(len(index_B), device=index_B.device), index_B]


def first_true(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Returns whether the last dimension holds a true value, and the first one's index or else 0."""
    # Inductor's CPU code cannot take the maximum of booleans.
    found, index = mask.int().max(-1)
    return found.bool(), index


def gather_tokens(tokens_BNH: Tensor, index_BM: Tensor) -> Tensor:
    """Returns each episode's tokens at its own indices. Copying rows of a flat table is faster than `gather`."""
    first_B1 = tokens_BNH.size(1) * torch.arange(len(index_BM), device=index_BM.device)[:, None]
    return tokens_BNH.flatten(0, 1).index_select(0, (first_B1 + index_BM).flatten()).unflatten(0, index_BM.shape)


def masked_mean(tokens_BNH: Tensor, mask_BN: Tensor) -> Tensor:
    """Returns the mean of the tokens where the mask is true."""
    weight_BN = mask_BN / mask_BN.sum(-1, keepdim=True)
    with full_precision(tokens_BNH):
        return (weight_BN.unsqueeze(-2) @ tokens_BNH.to(weight_BN.dtype)).squeeze(-2)


def entropy(logits: Tensor) -> Tensor:
    """Returns the entropy over the last dimension, without masked actions, for which 0 x -inf would be NaN."""
    log_probability = logits.float().log_softmax(-1)
    return -(log_probability.exp() * log_probability.masked_fill(logits == -torch.inf, 0)).sum(-1)
