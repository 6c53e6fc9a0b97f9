"""The two layouts of stored features that the reference codebases read: TSV and HDF5. Shapes: V views, D width."""

import base64
import binascii
import json
import mmap
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import atomic_path, read_json, write_json
from habitat_sdb.data.angles import VIEWS

MAX_WIDTH = 65536
_PROVENANCE = "habitat_sdb"
_ROW_START_BYTES = 1024
HDF5_ERRORS = (ValueError, OSError, KeyError, TypeError, RuntimeError)

# A scan, a viewpoint and its (V, D) features.
Row = tuple[str, str, np.ndarray]


class FeatureFile(ABC):
    """A file that is read where it lies, a viewpoint at a time. Its keys are `<scan>_<viewpoint>`."""

    keys: Container[str]
    provenance: dict[str, Any]  # how `habitat-sdb features` made it; empty for any other file

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def _read(self, key: str) -> np.ndarray: ...

    def read(self, key: str) -> np.ndarray:
        """Returns one viewpoint's (V, D) features, after checking their shape and that they are finite."""
        try:
            features_VD = self._read(key)
            if features_VD.ndim != 2 or len(features_VD) != VIEWS or not 0 < features_VD.shape[1] <= MAX_WIDTH:
                raise ValueError(f"its shape is {features_VD.shape}, not 36 views by 1 to {MAX_WIDTH:,} numbers")
            if not np.isfinite(features_VD).all():
                raise ValueError("it holds a value that is not finite")
        except (*HDF5_ERRORS, binascii.Error) as error:
            raise UserError(f"{self.path}: cannot use the features of {key}: {error}.") from error
        return features_VD


class _Tsv(FeatureFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        if not path.stat().st_size:
            raise UserError(f"{path} is empty.")
        with path.open("rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._content = content
        self._spans: dict[str, tuple[int, int]] = {}
        start = 0
        line = 0
        newline = b"\n" if content.find(b"\n") >= 0 else b"\r"
        while start < len(content):
            end = content.find(newline, start) + 1 or len(content)
            line += 1
            head = content[start : min(start + _ROW_START_BYTES, end)]
            *fields, rest = head.split(b"\t", 5)
            if head.strip() and rest.strip(b'"\r\n') != b"features":
                if len(fields) != 5:
                    raise UserError(
                        f"{path}, line {line}: expected six tab-separated columns in UTF-8, not {head[:40]!r}."
                    )
                key = "_".join(field.decode("utf-8-sig", "replace").strip('" ') for field in fields[:2])
                if key in self._spans:
                    raise UserError(f"{path}, line {line}: {key} appears twice.")
                self._spans[key] = start + len(head) - len(rest), end
            start = end
        self.keys = self._spans
        self.provenance = read_json(_beside(path), dict[str, Any]) if _beside(path).exists() else {}
        if self._spans and len({self.read(key).shape for key in (next(iter(self._spans)), key)}) > 1:
            raise UserError(f"{path} is truncated: its last row is shorter than its first. Copy it again.")

    def _read(self, key: str) -> np.ndarray:
        text = self._content[slice(*self._spans[key])].strip().strip(b'"')
        # Python 3's csv module writes bytes as b'...'.
        text = text[2:-1] if text.startswith(b"b'") else text
        if len(text) % (4 * VIEWS * 4 // 3):
            raise ValueError("its row is truncated, or is not base64 of 36 rows of float32")
        return np.frombuffer(base64.b64decode(text, validate=True), "<f4").reshape(VIEWS, -1)


class _Hdf5(FeatureFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._file, self.keys = open_hdf5(path)
        self.provenance = json.loads(self._file.attrs.get(_PROVENANCE, "{}"))

    def _read(self, key: str) -> np.ndarray:
        return np.asarray(own_dataset(self._file, key), np.float32)


def open_hdf5(path: Path) -> tuple[Any, set[str]]:
    """Returns an HDF5 file, open for reading, and its keys."""
    import h5py

    try:
        # Cluster file systems often refuse locks, which a reader does not need.
        file = h5py.File(path, "r", locking=False)
        return file, set(file)
    except HDF5_ERRORS as error:
        raise UserError(f"{path} is truncated, damaged or not an HDF5 file. Copy it again.") from error


def own_dataset(file: Any, key: str) -> Any:
    """Returns an array of an HDF5 file. Raises ValueError if it points into other files or is absurdly large."""
    import h5py

    dataset = file[key] if isinstance(file.get(key, getlink=True), h5py.HardLink) else None
    if not isinstance(dataset, h5py.Dataset) or dataset.external or dataset.is_virtual:
        raise ValueError("it is not an array held in this file")
    if dataset.size > 1024 * MAX_WIDTH:
        raise ValueError(f"its shape is {dataset.shape}")
    return dataset


def _beside(path: Path) -> Path:
    """Returns the file that holds a TSV's provenance, for which it has no room itself."""
    return path.with_name(f"{path.name}.json")


def open_feature_file(path: Path) -> FeatureFile:
    """Opens a feature file of the kind that its name says."""
    return _Tsv(path) if path.suffix.lower() == ".tsv" else _Hdf5(path)


def write_feature_file(
    path: Path, rows: Iterable[Row], camera: tuple[int, int, float], provenance: Mapping[str, Any]
) -> None:
    """Writes rows as TSV or HDF5, as the name says, whole or not at all."""
    with atomic_path(path) as scratch:
        if path.suffix.lower() == ".tsv":
            with scratch.open("wb") as text:
                for scan, viewpoint, features_VD in rows:
                    start = "\t".join([scan, viewpoint, *(f"{number:g}" for number in camera), ""]).encode()
                    text.write(start + base64.b64encode(features_VD.astype("<f4").tobytes()) + b"\n")
            write_json(_beside(path), provenance)
            return
        import h5py

        with h5py.File(scratch, "w", locking=False) as file:
            file.attrs[_PROVENANCE] = json.dumps(provenance)
            for scan, viewpoint, features_VD in rows:
                file.create_dataset(f"{scan}_{viewpoint}", data=features_VD, dtype="<f4")
