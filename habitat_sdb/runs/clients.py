"""What each house of a federation keeps to itself, in memory up to a budget and beyond it on disk.

A client's file is named after the round that produced it and is never rewritten. A checkpoint lists the files that
belong to it, so replacing that one small file moves the global and all personal models to a new round at once.
"""

from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from habitat_sdb.common.errors import UserError
from habitat_sdb.runs.tensor_files import prefixed, read_tensors, write_tensors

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
        with safe_open(path, "pt") as file:
            participations = int(file.metadata()["participations"])
        return ClientState(
            participations, *(read_tensors(path, f"{part}/") if part in parts else {} for part in _PARTS)
        )
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is missing or damaged. A federated checkpoint needs its clients/ folder.") from error


class ClientStore:
    def __init__(self, folder: Path, files: Mapping[str, str], budget_bytes: float) -> None:
        """`files` is a checkpoint's list: each house's file name."""
        self._folder, self._budget_bytes = folder, budget_bytes
        self._files, self._checkpointed = dict(files), set(files.values())
        self._held: OrderedDict[str, ClientState] = OrderedDict()
        self._unwritten: set[str] = set()
        self._held_bytes = 0

    def get(self, scan: str, parts: tuple[str, ...] = _PARTS) -> ClientState:
        if scan in self._held:
            return self._held[scan]
        return read_client(self._folder, self._files[scan], parts) if scan in self._files else NEW_CLIENT

    def put(self, scan: str, state: ClientState, label: str) -> None:
        """`state` is on the CPU. `label` tells this version of it from those that a checkpoint may still list."""
        if scan in self._files and self._files[scan] not in self._checkpointed:
            (self._folder / self._files[scan]).unlink(missing_ok=True)
        self._held_bytes += state.bytes - self._held.pop(scan, NEW_CLIENT).bytes
        self._held[scan], self._files[scan] = state, f"{scan}.{label}.safetensors"
        self._unwritten.add(scan)
        while self._held_bytes > self._budget_bytes:
            oldest = next(iter(self._held))
            self._write(oldest)
            self._held_bytes -= self._held.pop(oldest).bytes

    def write_all(self) -> dict[str, str]:
        """The list for a checkpoint, with every file in it on disk."""
        for scan in list(self._unwritten):
            self._write(scan)
        return dict(sorted(self._files.items()))

    def forget_older(self) -> None:
        """Once the checkpoint from `write_all` is safe, deletes the files that it does not list."""
        self._checkpointed = set(self._files.values())
        for path in self._folder.glob("*.safetensors"):
            if path.name not in self._checkpointed:
                path.unlink()

    def _write(self, scan: str) -> None:
        if scan in self._unwritten:
            state = self._held[scan]
            tensors = {name: t for part in _PARTS for name, t in prefixed(f"{part}/", getattr(state, part)).items()}
            write_tensors(self._folder / self._files[scan], tensors, {"participations": str(state.participations)})
            self._unwritten.remove(scan)
