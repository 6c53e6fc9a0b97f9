"""Named tensors on disk, as safetensors, so that opening a stranger's file runs no code."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import atomic_path


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def copied_to_cpu(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    with atomic_path(path) as scratch:
        try:
            # On a GPU an LSTM's weights are views of one buffer, which safetensors refuses.
            save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, scratch, metadata)
        except SafetensorError as error:
            raise UserError(f"Cannot write {path} ({error}). The earlier checkpoint is untouched.") from error


def read_tensors(path: Path, prefix: str) -> dict[str, Tensor]:
    with safe_open(path, "pt") as file:
        return {
            name.removeprefix(prefix): file.get_tensor(name) for name in list(file.keys()) if name.startswith(prefix)
        }
