"""Named tensors on disk, as safetensors, so that opening a stranger's file runs no code."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from habitat_sdb.common.disk_cache import digest
from habitat_sdb.common.errors import Damaged, UserError
from habitat_sdb.common.files import atomic_path

_CHECKSUMS = "checksums"
_HEADER_CHECKSUM = "seal"


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def copied_to_cpu(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    """Writes tensors atomically, with a checksum of each and of the header."""
    plain = {}
    storages = set()
    for name, tensor in tensors.items():
        # safetensors refuses tensors that share memory, such as tied weights.
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        plain[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    metadata = metadata | {_CHECKSUMS: json.dumps({name: _checksum(tensor) for name, tensor in plain.items()})}
    with atomic_path(path) as scratch:
        try:
            save_file(plain, scratch, metadata | {_HEADER_CHECKSUM: _header_checksum(metadata)})
        except SafetensorError as error:
            raise OSError(f"Cannot write {path.name}: {error}") from error


def read_metadata(path: Path) -> dict[str, str]:
    """Returns a file's header, after checking it."""
    with _opened(path) as (_, metadata):
        return metadata


def read_tensors(path: Path, prefix: str) -> dict[str, Tensor]:
    return dict(_checked_tensors(path, prefix))


def tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    return digest(sorted((name, _checksum(tensor.cpu().contiguous())) for name, tensor in tensors.items()))


def stored_digest(path: Path, prefix: str) -> str:
    """Returns the `tensors_digest` of some of a file's tensors, from its header alone if that has checksums."""
    checksums = json.loads(read_metadata(path).get(_CHECKSUMS, "{}"))
    if not checksums:
        return tensors_digest(read_tensors(path, prefix))
    return digest(
        sorted((name.removeprefix(prefix), crc) for name, crc in checksums.items() if name.startswith(prefix))
    )


def verify(path: Path) -> None:
    """Raises Damaged unless every tensor passes its checksum."""
    for _ in _checked_tensors(path, ""):
        pass


def _checked_tensors(path: Path, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors under a prefix, each after checking it. Files of format 1 have no checksums."""
    with _opened(path) as (file, metadata):
        checksums = json.loads(metadata.get(_CHECKSUMS, "{}"))
        for name in checksums or list(file.keys()):
            if name.startswith(prefix):
                tensor = file.get_tensor(name)
                if checksums and _checksum(tensor) != checksums[name]:
                    raise ValueError(f"{name} fails its checksum")
                yield name.removeprefix(prefix), tensor


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, str]]]:
    try:
        # safetensors calls any file that it cannot open missing, and a sound one would then count as damaged.
        path.open("rb").close()
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            checksum = metadata.pop(_HEADER_CHECKSUM, None)
            if checksum and checksum != _header_checksum(metadata):
                raise ValueError("its header fails its checksum")
            yield file, metadata
    except PermissionError as error:
        raise UserError(f"You may not read {path}. Ask its owner to allow that, with chmod.") from error
    except (SafetensorError, FileNotFoundError, ValueError) as error:
        raise Damaged(f"{path} is missing or damaged, or is not a habitat-sdb checkpoint ({error}).") from error


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data)


def _header_checksum(metadata: Mapping[str, str]) -> str:
    return str(zlib.crc32(json.dumps(metadata, sort_keys=True).encode()))
