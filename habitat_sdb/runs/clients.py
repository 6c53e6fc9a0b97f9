"""The state that each federated client keeps between rounds, in memory up to a budget and beyond it on disk.

A client's file is named after the round that produced it and is never rewritten. A checkpoint lists the files that
belong to it, so replacing that one small file moves the global and all personal models to a new round at once.
"""

from collections import OrderedDict
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from habitat_sdb.common.errors import Damaged
from habitat_sdb.runs.tensor_files import prefixed, read_metadata, read_tensors, write_tensors

Weights = dict[str, Tensor]

# The fields of a ClientState that hold tensors. They are also the prefixes of the tensors' names in its file.
_PARTS = ("weights", "fusion", "optimiser", "extra")


def count_bytes(weights: Weights) -> int:
    """Returns the size of these tensors in bytes."""
    return sum(tensor.nbytes for tensor in weights.values())


def cloned(tensors: Weights) -> Weights:
    """Returns copies on the same device, where the client's next round needs them."""
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


class ClientState(NamedTuple):
    """All that a client carries from one of its rounds to the next."""

    participations: int  # The number of rounds that it has trained in.
    weights: Weights  # Its personal model, which is empty if the strategy keeps none.
    fusion: Weights  # pFedNavi's or FedALA's W, for each tensor that has ever been fused.
    optimiser: Weights
    # Any other tensors that its strategy keeps. A state is replaced and never written to, so the default is safe.
    extra: Weights = {}  # noqa: RUF012

    @property
    def nbytes(self) -> int:
        """Returns the size of all its tensors in bytes."""
        return sum(count_bytes(getattr(self, part)) for part in _PARTS)


NEW_CLIENT = ClientState(0, {}, {}, {})


def clients_folder(checkpoint: Path) -> Path:
    """Returns the folder of the client files that this checkpoint lists."""
    return checkpoint.parent / "clients"


def read_client(folder: Path, name: str, parts: tuple[str, ...] = _PARTS) -> ClientState:
    """Returns the state in the folder's file of this name. The parts that are not asked for are left empty."""
    path = folder / Path(name).name
    try:
        participations = int(read_metadata(path)["participations"])
        tensors = {part: read_tensors(path, f"{part}/") if part in parts else {} for part in _PARTS}
    except (Damaged, KeyError, ValueError) as error:
        raise Damaged(f"{path} is missing or damaged. A federated checkpoint needs its clients/ folder.") from error
    return ClientState(participations, **tensors)


def write_client(path: Path, state: ClientState) -> None:
    """Writes a client's state as one safetensors file."""
    tensors: Weights = {}
    for part in _PARTS:
        tensors |= prefixed(f"{part}/", getattr(state, part))
    write_tensors(path, tensors, {"participations": str(state.participations)})


class ClientStore:
    """Holds every client's state. A new state is pending until `commit`, so a round cut short changes nothing."""

    def __init__(
        self, folder: Path, files: Mapping[str, str], budget_bytes: float, previous_files: Iterable[str] = ()
    ) -> None:
        """`files` gives each client's file in the latest checkpoint. An earlier one may need `previous_files`."""
        self._folder = folder
        self._budget_bytes = budget_bytes
        # Each client's file name, for the states of the round under way and for the committed ones.
        self.pending: dict[str, str] = {}
        self._committed = dict(files)
        self._latest_checkpoint = set(files.values())
        self._previous_checkpoint = set(previous_files)
        # The states in memory by file name, oldest first.
        self._cache: OrderedDict[str, ClientState] = OrderedDict()
        self._cached_bytes = 0
        self._unwritten: set[str] = set()

    def get(self, client: str, parts: tuple[str, ...] = _PARTS) -> ClientState:
        """Returns the client's newest state, pending or committed. If it is on disk, only `parts` are read."""
        name = self.pending.get(client) or self._committed.get(client)
        if name is None:
            return NEW_CLIENT
        return self._cache.get(name) or read_client(self._folder, name, parts)

    def put(self, client: str, state: ClientState, version: str) -> None:
        """Makes this the client's pending state, and moves the oldest states to disk if memory is past its budget.

        `version` goes into the file's name, to keep it apart from those that a checkpoint may still list.
        """
        name = f"{client}.{version}.safetensors"
        self.pending[client] = name
        self._evict(name)
        self._cache[name] = state
        self._cached_bytes += state.nbytes
        self._unwritten.add(name)
        while self._cached_bytes > self._budget_bytes:
            oldest = next(iter(self._cache))
            self._write(oldest)
            self._evict(oldest)

    def commit(self) -> None:
        """Adopts the pending states, and deletes the states that they replace unless a checkpoint lists them."""
        for client, name in self.pending.items():
            replaced = self._committed.get(client, name)
            if replaced == name:
                continue
            self._evict(replaced)
            if replaced not in self._latest_checkpoint and replaced not in self._previous_checkpoint:
                (self._folder / replaced).unlink(missing_ok=True)
        self._committed |= self.pending
        self.pending = {}

    def write_all(self) -> dict[str, str]:
        """Writes the committed states that are not yet on disk, and returns each client's file for a checkpoint."""
        for name in self._committed.values():
            self._write(name)
        return dict(sorted(self._committed.items()))

    def on_checkpoint_saved(self) -> set[str]:
        """Notes that a checkpoint now lists the committed states. Returns the files of it and of the one before."""
        self._previous_checkpoint = self._latest_checkpoint
        self._latest_checkpoint = set(self._committed.values())
        return self._latest_checkpoint | self._previous_checkpoint

    def _evict(self, name: str) -> None:
        self._cached_bytes -= self._cache.pop(name, NEW_CLIENT).nbytes
        self._unwritten.discard(name)

    def _write(self, name: str) -> None:
        if name in self._unwritten:
            write_client(self._folder / name, self._cache[name])
            self._unwritten.remove(name)


def delete_all_but(folder: Path, names: Container[str]) -> None:
    """Deletes every client file in the folder but those with these names."""
    for path in folder.glob("*.safetensors"):
        if path.name not in names:
            path.unlink()
