"""Published features in LMDB stores: NavGPT-2's patch tokens, and ScaleVLN's REVERIE objects.

Shapes: B episodes, V views (36), X stored views, P patch tokens, O objects, D width.
"""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any
from weakref import WeakValueDictionary

import h5py
import lmdb
import msgspec
import numpy as np
import torch
from torch import Tensor

from habitat_sdb.common.disk_cache import content_digest
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import read_json
from habitat_sdb.common.transfer import upload
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.angles import VIEWS
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.houses import House
from habitat_sdb.vision.augmentation import AugmentationSeeds
from habitat_sdb.vision.encoders import ColourEncoder
from habitat_sdb.vision.features import FeatureSource

_CANDIDATES_FILE = "scanvp_candidates.json"
_RECORD_ERRORS = (lmdb.Error, msgspec.DecodeError, LookupError, TypeError, ValueError)


class _Store:
    """An LMDB file whose values are msgpack, by `scan_viewpoint`."""

    def __init__(self, path: Path) -> None:
        try:
            self._environment = lmdb.open(str(path), subdir=False, readonly=True, lock=False, readahead=False)
        except lmdb.Error as error:
            raise UserError(f"{path} is not an LMDB store ({error}). Copy it again.") from error
        # The file is memory-mapped, so reading past its end would kill the process.
        if path.stat().st_size < (self._environment.info()["last_pgno"] + 1) * self._environment.stat()["psize"]:
            self._environment.close()
            raise UserError(f"{path} is truncated. Copy it again.")

    def get(self, key: str) -> Any:
        """Returns the value with its arrays unpacked, or None if the store lacks the key."""
        with self._environment.begin() as transaction:
            packed = transaction.get(key.encode())
        return None if packed is None else _with_arrays(msgspec.msgpack.decode(packed))


# LMDB allows a process to open a file only once.
_open_stores: WeakValueDictionary[Path, _Store] = WeakValueDictionary()


def _open_store(path: Path) -> _Store:
    resolved = path.resolve()
    return _open_stores.get(resolved) or _open_stores.setdefault(resolved, _Store(resolved))


def _with_arrays(value: Any) -> Any:
    """Unpacks what msgpack-numpy packed. That package would also unpickle arrays of objects, which can run code."""
    if isinstance(value, list):
        return [_with_arrays(item) for item in value]
    if not isinstance(value, dict):
        return value
    if b"data" in value:
        return np.frombuffer(value[b"data"], value[b"type"]).reshape(value.get(b"shape", ()))
    return {key: _with_arrays(item) for key, item in value.items()}


class _Candidate(msgspec.Struct, array_like=True):
    """The start of a neighbour's entry in NavGPT-2's scanvp_candidates.json."""

    view: Annotated[int, msgspec.Meta(ge=0, lt=VIEWS)]
    row: Annotated[int, msgspec.Meta(ge=0, lt=VIEWS)]  # of its picture among the viewpoint's stored ones


class PatchTokens(FeatureSource):
    """A vision model's tokens for the views that show a neighbour. Tens of gigabytes are read as they are needed."""

    # As with live pixels, the policy holds its own vision model and never reads this.
    width = ColourEncoder.width

    def __init__(self, config: VisionConfig, data: DataFolder, houses: Sequence[House], device: torch.device) -> None:
        self._path = data.features(config.source)
        self._store = _open_store(self._path)
        self._blank = config.blank
        self._device = device
        index = data.beside_annotations("r2r", _CANDIDATES_FILE, "It comes with NavGPT-2's annotations.")
        candidates = read_json(index, dict[str, dict[str, _Candidate]])
        self._keys = [f"{house.scan}_{viewpoint}" for house in houses for viewpoint in house.viewpoints]
        self._rows = [rows for house in houses for rows in _rows_by_view(house, candidates, index)]
        first_XPD = self._tokens(next((node for node, rows in enumerate(self._rows) if rows), 0))
        self.shape = (VIEWS, *first_XPD.shape[1:])
        self.dtype = first_XPD.dtype
        self.checksum = content_digest([self._path, index])

    def features(self, node_B: Tensor, seeds: AugmentationSeeds | None = None, preloaded: bool = False) -> Tensor:
        """Returns (B, V, P, D) tokens in the store's own precision. A view that shows no neighbour is all zeros."""
        return self.read(node_B.tolist())

    def read(self, nodes: Sequence[int]) -> Tensor:
        """Returns what `features` does, for nodes that are given on the host."""
        dtype = torch.from_numpy(np.empty(0, self.dtype)).dtype
        tokens_BVPD = torch.zeros(len(nodes), *self.shape, dtype=dtype, device=self._device)
        for tokens_VPD, node in zip(tokens_BVPD, nodes, strict=True):
            rows = self._rows[node]
            if rows and not self._blank:
                stored_XPD = self._tokens(node)
                if (stored_XPD.shape[1:], stored_XPD.dtype) != (self.shape[1:], self.dtype):
                    raise UserError(f"{self._path}: the tokens of {self._keys[node]} are not like the others.")
                tokens_VPD[list(rows)] = upload(stored_XPD[list(rows.values())], self._device)
        return tokens_BVPD

    def _tokens(self, node: int) -> np.ndarray:
        key = self._keys[node]
        try:
            tokens_XPD = self._store.get(key)
            if not (isinstance(tokens_XPD, np.ndarray) and tokens_XPD.ndim == 3 and tokens_XPD.dtype.kind == "f"):
                raise ValueError("it holds no array of views, tokens and features for it")
            if len(tokens_XPD) <= max(self._rows[node].values(), default=-1):
                raise ValueError(f"it has fewer views than {_CANDIDATES_FILE} lists")
            return np.asarray_chkfinite(tokens_XPD)
        except _RECORD_ERRORS as error:
            raise UserError(f"{self._path}: cannot use the tokens of {key}: {error}. Is it the right store?") from error


def _rows_by_view(house: House, candidates: dict[str, dict[str, _Candidate]], index: Path) -> list[dict[int, int]]:
    """Returns, for each of a house's viewpoints, the stored row that each view with a neighbour shows."""
    listed = [candidates.get(f"{house.scan}_{viewpoint}", {}) for viewpoint in house.viewpoints]
    rows = [{candidate.view: candidate.row for candidate in neighbours.values()} for neighbours in listed]
    edges = house.edges
    for source, target, view in zip(edges.source_E, edges.target_E, edges.view_E.tolist(), strict=True):
        candidate = listed[source].get(house.viewpoints[target])
        if candidate is None:
            raise UserError(
                f"{index} lacks a neighbour of {house.scan}_{house.viewpoints[source]}. Is it for these houses?"
            )
        # A neighbour that lies evenly between two views may have been put in the other one.
        rows[source].setdefault(view, candidate.row)
    return rows


def objects_as_hdf5(path: Path, keys: Iterable[str]) -> tuple[h5py.File, set[str]]:
    """Returns these viewpoints' objects as an HDF5 file in memory, in DUET's layout, and the keys that it has."""
    store = _open_store(path)
    file = h5py.File(io.BytesIO(), "w")
    for key in keys:
        try:
            objects = store.get(key)
            if objects and len(objects["fts"]):
                dataset = file.create_dataset(key, data=objects["fts"])
                dataset.attrs["directions"] = np.array(objects["centers"], float)
                dataset.attrs["sizes"] = np.array(objects["bboxes"], float)[:, 2:]  # left, top, width and height
                dataset.attrs["obj_ids"] = [str(name) for name in objects["obj_ids"]]
        except _RECORD_ERRORS as error:
            raise UserError(f"{path}: cannot use the objects of {key}: {error}. Is it the right store?") from error
    return file, set(file)
