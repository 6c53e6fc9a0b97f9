"""The server's side of a round: it checks the clients' updates and aggregates them by federated averaging (FedAvg)."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from habitat_sdb.runs.checkpoint import all_finite
from habitat_sdb.runs.clients import Weights, count_bytes


class Message(NamedTuple):
    """The update that a client uploads: its shared weights and its number of training episodes."""

    weights: Weights
    examples: int

    @property
    def nbytes(self) -> int:
        """Returns the size of the weights in bytes."""
        return count_bytes(self.weights)


def aggregate(global_weights: Weights, messages: Iterable[Message], server_lr: float) -> Weights:
    """Returns the global weights moved `server_lr` of the way to the clients' mean, weighted by their examples.

    With `server_lr` 1 this is FedAvg. Messages are read one at a time and not kept, so memory does not grow with the
    number of clients. A tensor that no client sends keeps its value.
    """
    sums: Weights = {}
    examples = 0
    for message in messages:
        examples += message.examples
        for name, tensor in message.weights.items():
            if name not in sums:
                # In float64 the order of the clients cannot show in the float32 result.
                sums[name] = torch.zeros_like(global_weights[name], dtype=torch.float64)
            sums[name].add_(tensor.to(sums[name].device), alpha=message.examples)
    aggregated = dict(global_weights)
    for name, total in sums.items():
        start = global_weights[name]
        aggregated[name] = start.double().lerp(total / examples, server_lr).to(start.dtype)
    return aggregated


def rejection_reason(message: Message, expected: Weights, max_examples: int) -> str | None:
    """Returns why the server must reject this update, or None if it is well formed."""
    if type(message.examples) is not int or not 1 <= message.examples <= max_examples:
        return f"its count of examples is not a whole number from 1 to federated.max_examples ({max_examples:,})"
    if _layout(message.weights) != _layout(expected):
        return "its tensors do not have the model's names, shapes and types"
    if expected and not all_finite(message.weights):
        return "it holds a value that is not finite"
    return None


def _layout(weights: Weights) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in weights.items()}
