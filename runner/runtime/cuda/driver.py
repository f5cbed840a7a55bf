"""Wraps the parts of the CUDA driver API that replay commands. The device's context must be current for each call."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Iterable, Sequence
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

from runner.core.interface.arrays import Array, address
from runner.core.targets import cuda

_ALIGNMENT = 256
_NON_BLOCKING, _NO_TIMING, _RELAXED_CAPTURE = 1, 2, 2
_MAX_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES.
_MAY_START_EARLY = 6  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION.

Handle = c_void_p


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_int * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


_EARLY = ctypes.pointer(_LaunchAttribute(_MAY_START_EARLY, (1,)))


class Arena:
    """Owns one block of the device's memory."""

    def __init__(self) -> None:
        self.start = self.size = 0

    def resize(self, size: int) -> None:
        """Replaces the block with one of this size. The old content is lost."""
        if self.size:
            start, self.size = self.start, 0
            call("cuMemFree_v2", c_uint64(start))
        if size:
            self.start, self.size = create("cuMemAlloc_v2", c_size_t(size)).value or 0, size


class Launcher:
    """Launches one kernel with a fixed grid, any number of times. Its `arguments` may change between launches."""

    def __init__(
        self,
        function: Handle,
        grid: Sequence[int],
        block: Sequence[int],
        shared_bytes: int,
        arguments: Sequence[int],
        *,
        may_start_early: bool,
    ) -> None:
        self.arguments = (c_uint64 * len(arguments))(*arguments)
        first = ctypes.addressof(self.arguments)
        self._config = _LaunchConfig(tuple(grid), tuple(block), shared_bytes, None, _EARLY, may_start_early)
        pointers = (c_void_p * len(arguments))(*range(first, first + 8 * len(arguments), 8))
        self._call = byref(self._config), function, pointers, None

    def __call__(self, stream: Handle) -> None:
        self._config.stream = stream
        call("cuLaunchKernelEx", *self._call)


def call(function: str, *arguments: object) -> None:
    if status := getattr(cuda.driver(), function)(*arguments):
        raise RuntimeError(f"{function} gave {cuda.name_of_error(status)}")


def create(function: str, *arguments: object) -> Handle:
    """Calls a driver function that writes a new handle through its first parameter, and returns that handle."""
    call(function, byref(handle := Handle()), *arguments)
    return handle


def new_stream() -> Handle:
    return create("cuStreamCreate", _NON_BLOCKING)


def new_event() -> Handle:
    return create("cuEventCreate", _NO_TIMING)


def function_in(module: Handle, name: str, shared_bytes: int) -> Handle:
    function = create("cuModuleGetFunction", module, name.encode())
    call("cuFuncSetAttribute", function, _MAX_SHARED_BYTES, shared_bytes)
    return function


def offsets_of(sizes: Iterable[int]) -> list[int]:
    """Returns the aligned offsets of consecutive blocks with these sizes, followed by their total size."""
    return [*itertools.accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0)]


def upload(target: int, array: Array, stream: Handle) -> None:
    if array.size:
        call("cuMemcpyHtoDAsync_v2", c_uint64(target), c_void_p(address(array)), c_size_t(array.nbytes), stream)


def download(array: Array, source: int, stream: Handle) -> None:
    if array.size:
        call("cuMemcpyDtoHAsync_v2", c_void_p(address(array)), c_uint64(source), c_size_t(array.nbytes), stream)


def copy(source: int, target: int, size: int, stream: Handle) -> None:
    call("cuMemcpyDtoDAsync_v2", c_uint64(target), c_uint64(source), c_size_t(size), stream)


def fill(target: int, pattern: int, bits: int, size: int, stream: Handle) -> None:
    call(f"cuMemsetD{bits}Async", c_uint64(target), c_uint(pattern), c_size_t(8 * size // bits), stream)


def is_capturing(stream: Handle) -> bool:
    call("cuStreamIsCapturing", stream, byref(status := c_int()))
    return bool(status.value)


def capture(work: Callable[[Handle], None], stream: Handle) -> Handle:
    """Captures what `work` puts on the stream, and returns it as an executable CUDA graph."""
    call("cuStreamBeginCapture_v2", stream, _RELAXED_CAPTURE)
    try:
        work(stream)
    finally:
        call("cuStreamEndCapture", stream, byref(graph := Handle()))
    try:
        return create("cuGraphInstantiateWithFlags", graph, c_uint64(0))
    finally:
        call("cuGraphDestroy", graph)
