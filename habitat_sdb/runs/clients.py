"""What each house of a federation keeps to itself, in memory up to a budget and beyond it on disk.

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


class ClientState(NamedTuple):
    participations: int
    weights: Weights  # the house's own model; empty where the method keeps none
    fusion: Weights  # W, for each tensor that has ever been fused
    optimiser: Weights

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for part in self[1:] for tensor in part.values())


NEW_CLIENT = ClientState(0, {}, {}, {})
_PARTS = ClientState._fields[1:]


def clients_folder(checkpoint: Path) -> Path:
    return checkpoint.parent / "clients"


def read_client(folder: Path, name: str, parts: tuple[str, ...] = _PARTS) -> ClientState:
    path = folder / Path(name).name
    try:
        participations = int(read_metadata(path)["participations"])
        return ClientState(
            participations, *(read_tensors(path, f"{part}/") if part in parts else {} for part in _PARTS)
        )
    except (Damaged, KeyError, ValueError) as error:
        raise Damaged(f"{path} is missing or damaged. A federated checkpoint needs its clients/ folder.") from error


def write_client(path: Path, state: ClientState) -> None:
    tensors = {name: t for part in _PARTS for name, t in prefixed(f"{part}/", getattr(state, part)).items()}
    write_tensors(path, tensors, {"participations": str(state.participations)})


class ClientStore:
    """A round's new states count only once it is committed, so that one cut short leaves no trace."""

    def __init__(self, folder: Path, files: Mapping[str, str], budget_bytes: float, kept: Iterable[str] = ()) -> None:
        """`files` is a checkpoint's list: each house's file name. `kept` are those of the checkpoint before it."""
        self._folder = folder
        self._budget_bytes = budget_bytes
        self.pending: dict[str, str] = {}
        self._files = dict(files)
        self._latest = set(files.values())
        self._previous = set(kept)
        self._held: OrderedDict[str, ClientState] = OrderedDict()
        self._unwritten: set[str] = set()
        self._held_bytes = 0

    def get(self, scan: str, parts: tuple[str, ...] = _PARTS) -> ClientState:
        if (name := self.pending.get(scan) or self._files.get(scan)) is None:
            return NEW_CLIENT
        return self._held.get(name) or read_client(self._folder, name, parts)

    def put(self, scan: str, state: ClientState, label: str) -> None:
        """`state` is held on its own device. `label` tells this version from those that a checkpoint may still list."""
        self.pending[scan] = name = f"{scan}.{label}.safetensors"
        self._held_bytes += state.bytes - self._held.pop(name, NEW_CLIENT).bytes
        self._held[name] = state
        self._unwritten.add(name)
        while self._held_bytes > self._budget_bytes:
            self._write(oldest := next(iter(self._held)))
            self._release(oldest)

    def commit(self) -> None:
        for scan, name in self.pending.items():
            if (old := self._files.get(scan, name)) != name:
                self._release(old)
                if old not in self._latest and old not in self._previous:
                    (self._folder / old).unlink(missing_ok=True)
        self._files = self._files | self.pending
        self.pending = {}

    def write_all(self) -> dict[str, str]:
        """The committed states' list for a checkpoint, with every file in it on disk."""
        for name in self._files.values():
            self._write(name)
        return dict(sorted(self._files.items()))

    def checkpointed(self) -> set[str]:
        """Call it once the checkpoint from `write_all` is safe. Gives the files that it or the one before lists."""
        self._latest, self._previous = set(self._files.values()), self._latest
        return self._latest | self._previous

    def _release(self, name: str) -> None:
        self._held_bytes -= self._held.pop(name, NEW_CLIENT).bytes
        self._unwritten.discard(name)

    def _write(self, name: str) -> None:
        if name in self._unwritten:
            write_client(self._folder / name, self._held[name])
            self._unwritten.remove(name)


def delete_all_but(folder: Path, names: Container[str]) -> None:
    for path in folder.glob("*.safetensors"):
        if path.name not in names:
            path.unlink()
