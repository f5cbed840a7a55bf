"""Detects that weights have changed since they were compiled.

PyTorch counts most in-place writes to a tensor, but not those of a fused optimizer, those through `.data` or a NumPy
view, or those to a tensor that was made under `inference_mode`. Only reading the bytes reveals these.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import google_crc32c
import numpy as np
import torch

from runner.core.interface.arrays import Array, to_numpy

_SAMPLE_BYTES = 64
_BLOCK_BYTES = 4096

_checksum: Callable[[Array], int] = google_crc32c.value


class WeightWatcher:
    """Remembers the state of some weights, without keeping them or their memory alive.

    If they are `frozen`, only a few bytes of each are read, which is enough to notice a write to the whole of one.
    `tables` are the positions of the embedding tables, of which a call needs to check only the rows that it reads.
    """

    def __init__(self, weights: Sequence[torch.Tensor], *, frozen: bool, tables: Collection[int] = ()) -> None:
        self._headers = _headers(weights)
        self._tables = {
            n: _TableChecksums(weights[n])
            for n in tables
            if not frozen and weights[n].is_cpu and weights[n].is_contiguous()
        }
        memories = [memory_of(weight) for n, weight in enumerate(weights) if weight.is_cpu and n not in self._tables]
        self._regions = [sample for memory in memories for sample in _samples(memory)] if frozen else memories
        self._checksums = list(map(_checksum, self._regions))
        # PyTorch has no checksum that is both fast and strong on a GPU, so those weights are compared with a copy.
        self._copies = {n: _bytes_of(x).clone() for n, x in enumerate(weights) if not frozen and not x.is_cpu}

    def has_changed(
        self, weights: Sequence[torch.Tensor], indices: Mapping[int, Iterable[torch.Tensor]] | None = None
    ) -> bool:
        """Returns whether a weight changed. With `indices`, only those rows of each embedding table are checked."""
        return (
            _headers(weights) != self._headers  # This comes first, because the memory may have been freed otherwise.
            or list(map(_checksum, self._regions)) != self._checksums
            or any(table.has_changed(indices[n] if indices else None) for n, table in self._tables.items())
            or not all(torch.equal(_bytes_of(weights[n]), copy) for n, copy in self._copies.items())
        )


class ModuleWatcher:
    """Notices when a part of a module is replaced, or when PyTorch counts a write to one of its tensors.

    It reads no weight, and so is cheap enough for every call.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        tables = (table for part in module.modules() for table in (part._modules, part._parameters, part._buffers))
        self._tables: list[Mapping[str, Any]] = [table for table in tables if table]
        self._parts = self._current_parts()  # They are kept, so that no new part can have the id of an old one.
        self._tensors = [x for x in self._parts if isinstance(x, torch.Tensor) and not x.is_inference()]
        self._state = self._current_state()

    def has_changed(self) -> bool:
        return self._current_state() != self._state

    def _current_parts(self) -> list[Any]:
        return [part for table in self._tables for part in table.values()]

    def _current_state(self) -> list[int]:
        return [*map(id, self._current_parts()), *[x._version for x in self._tensors]]


class _TableChecksums:
    """Keeps a checksum for each block of a few rows of an embedding table."""

    def __init__(self, weight: torch.Tensor) -> None:
        row_bytes = max(1, weight.shape[1] * weight.element_size())
        self._memory, self._rows_per_block = memory_of(weight), max(1, _BLOCK_BYTES // row_bytes)
        self._block_bytes = self._rows_per_block * row_bytes
        self._checksums = list(map(self._checksum, range(-(-len(self._memory) // self._block_bytes))))

    def has_changed(self, indices: Iterable[torch.Tensor] | None) -> bool:
        blocks: Iterable[int] = range(len(self._checksums))
        if indices is not None:
            rows = np.concatenate([to_numpy(tensor).ravel() for tensor in indices])
            blocks = filter(range(len(self._checksums)).__contains__, np.unique(rows // self._rows_per_block).tolist())
        return any(self._checksum(block) != self._checksums[block] for block in blocks)

    def _checksum(self, block: int) -> int:
        return _checksum(self._memory[block * self._block_bytes : (block + 1) * self._block_bytes])


def _headers(weights: Sequence[torch.Tensor]) -> list[object]:
    return [(x.data_ptr(), x.shape, x.stride(), x.dtype, x.is_inference() or x._version) for x in weights]


def _samples(memory: Array) -> list[Array]:
    starts = (0, len(memory) // 2, max(0, len(memory) - _SAMPLE_BYTES))
    return [memory[start : start + _SAMPLE_BYTES] for start in starts]


def memory_of(weight: torch.Tensor) -> Array:
    """Returns the bytes of a CPU weight. The array does not own them, and is valid only while the weight is."""
    return np.frombuffer(memoryview((ctypes.c_char * _span(weight)).from_address(weight.data_ptr())), np.uint8)


def _bytes_of(weight: torch.Tensor) -> torch.Tensor:
    start = int(weight.storage_offset()) * weight.element_size()
    return weight.new_empty(0, dtype=torch.uint8).set_(weight.untyped_storage())[start : start + _span(weight)]


def _span(weight: torch.Tensor) -> int:
    """Counts the bytes from a weight's first element to its last. Several weights may share one storage."""
    last = sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride(), strict=True))
    return (last + 1) * weight.element_size() if weight.numel() else 0
