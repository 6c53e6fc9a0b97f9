"""Lets a CUDA kernel find arrays by their address, so that one launch can read any number of scenes in place.

A table holds one int64 row for each frame. Each array takes three of its columns: address, rows and columns.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import config, cuda
from torch import Tensor

from habitat_sdb.common.transfer import upload
from habitat_sdb.vision.raster.kernels import Array

# A CUDA function may not return an array that it made, so these are inlined before their types are inferred.
inlined = cuda.jit(device=True, inline="always")

# The simulator runs kernels as Python on the host's memory, where ctypes does the intrinsic's work.
if config.ENABLE_CUDASIM:
    from numba import carray

    def _pointer(address: Any) -> Any:
        return ctypes.c_void_p(int(address))

else:
    from numba.cuda import types
    from numba.cuda.extending import intrinsic
    from numba.cuda.np.numpy_support import carray

    @intrinsic  # type: ignore[no-redef]
    def _pointer(typing_context: Any, address: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

        return types.voidptr(types.int64), lower


def address_table(groups: Sequence[Sequence[Tensor]], dtypes: Sequence[torch.dtype], device: torch.device) -> Tensor:
    """Returns a row for each group of tensors. A group that is listed many times is described once."""
    distinct = {id(group): group for group in groups}
    rows = {key: [_columns(*pair) for pair in zip(group, dtypes, strict=True)] for key, group in distinct.items()}
    return upload(np.array([rows[id(group)] for group in groups], np.int64).reshape(len(groups), -1), device)


def _columns(tensor: Tensor, dtype: torch.dtype) -> tuple[int, int, int]:
    # A kernel cannot tell when an address holds something other than it expects.
    if tensor.dtype != dtype or not tensor.is_contiguous():
        raise ValueError(f"A kernel needs contiguous {dtype}, not {tensor.dtype} with strides {tensor.stride()}.")
    if tensor.is_cuda:
        # Its memory must not be reused while this stream still reads it, even if its scene is evicted.
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return tensor.data_ptr(), len(tensor), tensor.numel() // len(tensor)


@inlined
def columns_at(row: Array, place: Any) -> Any:
    return row[3 * place + 2]


@inlined
def vector_at(row: Array, place: Any, dtype: Any) -> Array:
    return carray(_pointer(row[3 * place]), (row[3 * place + 1] * row[3 * place + 2],), dtype)


@inlined
def matrix_at(row: Array, place: Any, dtype: Any) -> Array:
    return carray(_pointer(row[3 * place]), (row[3 * place + 1], row[3 * place + 2]), dtype)
