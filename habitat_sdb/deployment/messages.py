"""The messages between the server and its clients, as Flower records. Each side validates all that it reads."""

from typing import Annotated, Any, TypeVar

import msgspec
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import parse_json
from habitat_sdb.runs.clients import Weights

T = TypeVar("T")
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]


class Request(msgspec.Struct):
    """What the server sends with the global weights to ask a client for a local round."""

    federation: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{16}\Z")]  # The run's id, which names a folder.
    settings: dict[str, Any]
    tokenizer: str
    round: _Count
    epochs: Annotated[float, msgspec.Meta(gt=0, le=1e6)]
    accepted: _Count  # The last round in which the server accepted this client's update.
    fine_tune: bool = False


class Report(msgspec.Struct, omit_defaults=True):
    """All that a client sends beside its weights. With privacy on, it holds only a count of one example."""

    examples: int
    loss: Annotated[float, msgspec.Meta(ge=0, le=1e30)] | None = None
    iterations: Annotated[int, msgspec.Meta(ge=1, le=2**31)] = 1


def pack(header: Request | Report, weights: Weights) -> RecordDict:
    """Returns the content of a Flower message that carries this header and these weights."""
    arrays = ArrayRecord({name: Array(tensor.cpu().numpy()) for name, tensor in weights.items()})
    return RecordDict({"header": ConfigRecord({"json": msgspec.json.encode(header)}), "weights": arrays})


def unpack(content: RecordDict, schema: type[T]) -> tuple[T, Weights]:
    """Returns a message's header and weights. Raises UserError if they are malformed."""
    try:
        header: Any = content.config_records["header"]["json"]
        weights = {name: torch.from_numpy(array.numpy()) for name, array in content.array_records["weights"].items()}
        return parse_json(header, schema, "its header"), weights
    except (KeyError, ValueError, TypeError, EOFError, MemoryError, OverflowError) as error:
        raise UserError("it cannot be read") from error
