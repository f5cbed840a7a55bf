"""Converts between torch tensors and NumPy arrays without a copy, and without importing torch."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from runner.core.interface.dtypes import numpy_dtype

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

Run: TypeAlias = Callable[[Sequence[Array]], list[Array]]
"""A run maps a signature's inputs to its outputs, and raises UsageError for inputs that the model rejects."""

ALIGNMENT = 64
"""IREE can use memory in place only if its address is a multiple of this many bytes."""


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_tensor(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_torch(value)


def to_numpy(tensor: Any) -> Array:
    if isinstance(tensor, np.ndarray):
        return tensor
    torch = sys.modules["torch"]
    if tensor.dtype is torch.bfloat16:
        return to_numpy(tensor.detach().view(torch.int16)).view(numpy_dtype("bfloat16"))
    try:
        array: Array = tensor.numpy()
    except (RuntimeError, TypeError):  # `force` costs microseconds, and few tensors need it.
        array = tensor.numpy(force=True)
    return array


def to_torch(array: Array) -> Any:
    """Returns a tensor that shares the array's memory, which must be writable."""
    torch = sys.modules["torch"]
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def address(array: Array) -> int:
    return array.ctypes.data


def is_aligned(array: Array) -> bool:
    """Returns whether IREE can use the array in place: it must be aligned, contiguous and writable."""
    return array.flags.carray and address(array) % ALIGNMENT == 0


def aligned(array: Array) -> Array:
    """Returns the array itself if IREE can use it in place, and else a copy that it can."""
    if is_aligned(array):
        return array
    copy = allocate(array.shape, array.dtype, np.empty)
    copy[...] = array
    return copy


def allocate(shape: Sequence[int], dtype: np.dtype[Any], make: Callable[[int, Any], Array] = np.zeros) -> Array:
    """Returns a new array that IREE can use in place."""
    memory = make(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -address(memory) % ALIGNMENT)


def as_bytes(array: Array) -> Array:
    """Views a contiguous array as uint8, because the buffer protocol refuses some other dtypes."""
    return array.reshape(-1).view(np.uint8)
