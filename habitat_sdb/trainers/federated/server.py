"""What a server receives, and what it makes of it."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from habitat_sdb.runs.checkpoint import all_finite
from habitat_sdb.runs.clients import Weights


class Message(NamedTuple):
    weights: Weights
    examples: int

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.weights.values())


def fault_in(message: Message, expected: Weights, max_examples: int) -> str | None:
    """Why an update must be refused, if it must."""
    if type(message.examples) is not int or not 1 <= message.examples <= max_examples:
        return f"its count of examples is not a whole number from 1 to federated.max_examples ({max_examples:,})"
    forms = [{name: (t.shape, t.dtype) for name, t in weights.items()} for weights in (message.weights, expected)]
    if forms[0] != forms[1]:
        return "its tensors do not have the model's names, shapes and types"
    return "it holds a value that is not finite" if expected and not all_finite(message.weights) else None


def aggregate(global_weights: Weights, messages: Iterable[Message], server_lr: float) -> Weights:
    """Moves toward the clients' size-weighted mean. Messages are read one at a time and never kept."""
    sums: Weights = {}
    examples = 0
    for message in messages:
        examples += message.examples
        for name, tensor in message.weights.items():
            # In float64 the order of the clients cannot show in the float32 result.
            if name not in sums:
                sums[name] = torch.zeros_like(global_weights[name], dtype=torch.float64)
            sums[name].add_(tensor.to(sums[name].device), alpha=message.examples)
    moved = {name: global_weights[name].double().lerp_(total / examples, server_lr) for name, total in sums.items()}
    return {name: moved.get(name, tensor).to(tensor.dtype) for name, tensor in global_weights.items()}
