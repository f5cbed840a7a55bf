"""Moves a call's tensors to a device and back."""

from __future__ import annotations

import collections
import contextlib
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from runner.core.interface.arrays import ALIGNMENT, Array, as_bytes, is_torch
from runner.core.interface.dtypes import name_of
from runner.core.targets import cuda
from runner.runtime.binding import iree

_HOST = int(iree.MemoryType.HOST_LOCAL) | int(iree.MemoryType.DEVICE_VISIBLE)
_READ_BACK = _HOST | int(iree.MemoryType.HOST_CACHED)  # Uncached memory is write-combined, and slow to read.
_DEVICE = int(iree.MemoryType.DEVICE_LOCAL)
_USAGE = int(iree.BufferUsage.DEFAULT)
_MAPPED = _USAGE | int(iree.BufferUsage.MAPPING)
_STAGING = int(iree.BufferUsage.TRANSFER) | int(iree.BufferUsage.MAPPING)

_NO_CONTEXT = contextlib.nullcontext()

Dtype = np.dtype[Any]

_dropped = collections.defaultdict[int, collections.deque[Any]](collections.deque)
"""For each cuda device, this holds the results that torch has freed, until torch's streams are done with them."""


class InPlace:
    """Passes tensors to the CPU, which works directly in the caller's memory."""

    def __init__(self, device: Any) -> None:
        self._allocator = device.allocator

    def active(self) -> AbstractContextManager[None]:
        """Returns the context manager inside which IREE may allocate, free or run."""
        return _NO_CONTEXT

    def trim(self) -> None:
        with self.active():
            self._allocator.trim()

    def send(self, array: Array) -> Any:
        """Returns an IREE buffer for an aligned array."""
        memory = array if array.dtype.kind != "V" else as_bytes(array)
        return self._allocator.import_host_allocation(memory, _HOST, _MAPPED)

    def receive(self, view: Any, dtype: Dtype, like: Any = None) -> Array:
        array: Array = view.map().asarray(view.shape, dtype)
        return array


class CopyTransfer(InPlace):
    """Copies tensors to and from a GPU's own memory, which IREE's Python API cannot map."""

    def __init__(self, device: Any) -> None:
        super().__init__(device)
        self._device, self._copied, self._count = device, device.create_semaphore(0), 0

    def send(self, array: Array) -> Any:
        # No device can allocate an empty buffer.
        content = as_bytes(array) if array.size else np.zeros(ALIGNMENT, np.uint8)
        return self._allocator.allocate_buffer_copy(_DEVICE, _USAGE, self._device, content)

    def receive(self, view: Any, dtype: Dtype, like: Any = None) -> Array:
        result = np.empty(view.shape, dtype)
        if result.size:
            source, self._count = view.get_buffer(), self._count + 1
            staging = self._allocator.allocate_buffer(_READ_BACK, _STAGING, source.byte_length())
            self._device.queue_copy(source, staging, [], [(self._copied, self._count)])
            self._copied.wait(self._count)
            as_bytes(result)[:] = staging.map().asarray([result.nbytes], np.dtype(np.uint8))
        return result


class SharedWithTorch(CopyTransfer):
    """Passes torch's cuda tensors in and out without a copy. IREE shares torch's context, but not its stream."""

    def __init__(self, device: Any, index: int) -> None:
        super().__init__(device)
        self._index = index

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Waits for torch, which may still be writing an input, or reading a freed result on any stream."""
        torch, dropped = sys.modules.get("torch"), _dropped[self._index]
        with cuda.current(self._index):
            ready = _drained(dropped)
            if torch and torch.cuda.is_initialized():
                if ready:
                    torch.cuda.synchronize(self._index)
                else:
                    torch.cuda.current_stream(self._index).synchronize()
            ready.clear()
            yield

    def send(self, array: Any) -> Any:
        if not is_torch(array):
            return super().send(array)
        if not array.numel():
            return super().send(np.empty(0))
        capsule = sys.modules["torch"].utils.dlpack.to_dlpack(array.view(-1))
        return self._device.from_dlpack_capsule(capsule).get_buffer()

    def receive(self, view: Any, dtype: Dtype, like: Any = None) -> Any:
        """Returns a tensor that wraps IREE's buffer, on the device of `like`. Without `like`, it returns an array."""
        if like is None:
            return super().receive(view, dtype)
        torch = sys.modules["torch"]
        kind = getattr(torch, name_of(dtype))
        if not view.byte_length:
            return like.new_empty(view.shape, dtype=kind)
        capsule = self._device.create_dlpack_capsule(view, *map(int, like.__dlpack_device__()))
        tensor = torch.from_dlpack(capsule).view(kind)
        weakref.finalize(tensor.untyped_storage(), _dropped[self._index].append, view).atexit = False
        is_weight = int(view.get_buffer().allowed_usage()) & int(iree.BufferUsage.SHARING_IMMUTABLE)
        return tensor.clone() if is_weight else tensor


def dense(tensor: Any) -> Any:
    """Returns the torch tensor itself if IREE can use it in place, and otherwise a contiguous, aligned copy."""
    if tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=sys.modules["torch"].contiguous_format)


def is_resident(tensor: Any, index: int) -> bool:
    """Tells whether the value is a torch tensor on the cuda device with this index."""
    return is_torch(tensor) and tensor.is_cuda and tensor.device.index == index


def for_device(driver: str, index: int, device: Any) -> InPlace:
    if driver == "cuda":
        return SharedWithTorch(device, index)
    return CopyTransfer(device) if driver == "vulkan" else InPlace(device)


def overlapping(outputs: Sequence[Any], others: Sequence[Any]) -> list[int]:
    """Returns the positions of the outputs that share memory with `others` or an earlier output, and need a copy."""
    ranges = [_byte_range(item) for item in (*others, *outputs)]
    return [
        n
        for n, (start, stop) in enumerate(ranges[len(others) :])
        if any(max(start, begin) < min(stop, end) for begin, end in ranges[: len(others) + n])
    ]


def _drained(queue: collections.deque[Any]) -> list[Any]:
    items = []
    with contextlib.suppress(IndexError):
        while True:
            items.append(queue.popleft())
    return items


def _byte_range(tensor: Any) -> tuple[int, int]:
    if is_torch(tensor):
        return tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    return np.lib.array_utils.byte_bounds(tensor)
