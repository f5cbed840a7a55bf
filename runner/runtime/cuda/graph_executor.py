"""Replays a program's commands on the caller's stream, and uses the caller's tensors in place."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from runner.core.interface import tensorfile
from runner.core.interface.arrays import Array, is_torch
from runner.core.interface.dtypes import name_of
from runner.core.targets import cuda
from runner.core.targets.gpu import NoDeviceError
from runner.runtime.cuda import driver
from runner.runtime.cuda.bound_commands import BoundCommands, LoadedKernel
from runner.runtime.cuda.commands import Commands
from runner.runtime.cuda.driver import Arena, Handle, offsets_of

_KEPT_SHAPES = 64
_WAITS_FOR_ITS_INPUTS = "griddepcontrol.wait"
# From this version of CUDA on, a graph can hold a launch that starts before the previous one has ended.
_OVERLAPS_IN_GRAPHS = (12, 3)


class CudaGraphExecutor:
    """Runs one call at a time. Calls share scratch memory, so it orders them on the device even across streams."""

    def __init__(
        self, commands: Commands, weights: Array, dtypes: Sequence[np.dtype[Any]], index: int, *, overlaps: bool = True
    ) -> None:
        """With `overlaps`, a kernel that supports it starts its setup while the previous kernel still runs."""
        self._commands, self._dtypes, self._index = commands, dtypes, index
        self._by_shapes: dict[tuple[tuple[int, ...], ...], BoundCommands] = {}
        self._cleanup = contextlib.ExitStack()
        self._scratch, self._staging, self._weights = Arena(), Arena(), Arena()
        for arena in (self._scratch, self._staging, self._weights):
            self._cleanup.callback(arena.resize, 0)
        weakref.finalize(self, _release, self._cleanup, self._by_shapes, index).atexit = False
        with cuda.current(index):
            self._stream = self._last_stream = self._own(driver.new_stream(), "cuStreamDestroy_v2")
            self._done = self._own(driver.new_event(), "cuEventDestroy_v2")
            self._functions = self._load(overlaps and cuda.driver_version() >= _OVERLAPS_IN_GRAPHS)
            self._cleanup.callback(driver.call, "cuEventSynchronize", self._done)
            self._addresses = self._upload(weights)

    def invoke(self, _: object, shapes: tuple[tuple[int, ...], ...], inputs: Sequence[Any], like: Any) -> list[Any]:
        """Makes one call. If `like` is a tensor, the results are too, and are only queued on its current stream."""
        with cuda.current(self._index):
            stream = self._stream if like is None else Handle(current_stream(like))
            if stream.value != self._last_stream.value:
                driver.call("cuStreamWaitEvent", stream, self._done, 0)
                self._last_stream = stream
            bound = self._bound_for(shapes)
            addresses = [x.data_ptr() if is_torch(x) else 0 for x in inputs]
            blocks = [] if like is None else [empty(like, size) for size in bound.result_bytes]
            try:
                if is_staged := like is None or not all(map(is_torch, inputs)):
                    self._stage(inputs, addresses, bound.result_bytes if like is None else (), stream)
                addresses += [block.data_ptr() for block in blocks]
                bound.replay(addresses, stream)
                if like is None:
                    return self._download(bound, addresses[len(inputs) :], stream)
            finally:
                driver.call("cuEventRecord", self._done, stream)
            if is_staged:  # The caller may change its array as soon as we return.
                driver.call("cuStreamSynchronize", stream)
        return self._tensors(bound, blocks)

    def capture(self, shapes: tuple[tuple[int, ...], ...], inputs: Sequence[Any], like: Any) -> list[Any]:
        """Adds a call to the CUDA graph that the user is capturing on torch's current stream.

        We cannot see when that graph is launched, so it gets scratch memory of its own, from its memory pool. Our event
        and our graphs are left out, because a capture may not depend on work that is outside it.
        """
        with cuda.current(self._index):
            bound = BoundCommands(self._commands, shapes)
            scratch, *blocks = (empty(like, size) for size in (bound.scratch_bytes, *bound.result_bytes))
            bound.bind(self._functions, self._addresses, scratch.data_ptr(), self._stream)
            bound.replay([tensor.data_ptr() for tensor in (*inputs, *blocks)], Handle(current_stream(like)))
        return self._tensors(bound, blocks)

    def _tensors(self, bound: BoundCommands, blocks: Sequence[Any]) -> list[Any]:
        torch = sys.modules["torch"]
        return [
            blocks[block][start:stop].view(getattr(torch, name_of(dtype))).view(shape)
            for (block, start, stop, shape), dtype in zip(bound.results, self._dtypes, strict=True)
        ]

    def _bound_for(self, shapes: tuple[tuple[int, ...], ...]) -> BoundCommands:
        by_shapes = self._by_shapes
        if (bound := by_shapes.pop(shapes, None)) is None:
            bound = BoundCommands(self._commands, shapes)
            if bound.scratch_bytes > self._scratch.size:
                _close_all(by_shapes)
                self._reserve(self._scratch, bound.scratch_bytes)
            elif len(by_shapes) == _KEPT_SHAPES:
                by_shapes.pop(next(iter(by_shapes))).close()
            bound.bind(self._functions, self._addresses, self._scratch.start, self._stream)
        by_shapes[shapes] = bound
        return bound

    def _stage(self, inputs: Sequence[Any], addresses: list[int], result_bytes: Sequence[int], stream: Handle) -> None:
        """Uploads the inputs that are on the host, makes room for results that go there, and updates `addresses`."""
        *offsets, total = offsets_of([*(0 if is_torch(x) else x.nbytes for x in inputs), *result_bytes])
        self._reserve(self._staging, total)
        for n, x in enumerate(inputs):
            if not is_torch(x):
                addresses[n] = self._staging.start + offsets[n]
                driver.upload(addresses[n], x, stream)
        addresses += [self._staging.start + offset for offset in offsets[len(inputs) :]]

    def _download(self, bound: BoundCommands, blocks: Sequence[int], stream: Handle) -> list[Array]:
        arrays = []
        for (block, start, _, shape), dtype in zip(bound.results, self._dtypes, strict=True):
            arrays.append(np.empty(shape, dtype))
            driver.download(arrays[-1], blocks[block] + start, stream)
        driver.call("cuStreamSynchronize", stream)
        return arrays

    def _reserve(self, arena: Arena, size: int) -> None:
        if size > arena.size:
            driver.call("cuEventSynchronize", self._done)
            arena.resize(size)

    def _load(self, overlaps: bool) -> list[LoadedKernel]:
        texts = self._commands.modules
        modules = [self._own(driver.create("cuModuleLoadData", ptx.encode()), "cuModuleUnload") for ptx in texts]
        return [
            LoadedKernel(
                driver.function_in(modules[kernel.module], kernel.name, kernel.shared_bytes),
                may_start_early=overlaps and _WAITS_FOR_ITS_INPUTS in texts[kernel.module],
            )
            for kernel in self._commands.kernels
        ]

    def _upload(self, weights: Array) -> dict[str, int]:
        regions = tensorfile.regions(weights)
        *offsets, total = offsets_of([region.nbytes for region in regions.values()])
        self._weights.resize(total)
        addresses = {spec.name: self._weights.start + offset for spec, offset in zip(regions, offsets, strict=True)}
        for spec, region in regions.items():
            driver.upload(addresses[spec.name], region, self._stream)
        driver.call("cuStreamSynchronize", self._stream)
        return addresses

    def _own(self, handle: Handle, destructor: str) -> Handle:
        self._cleanup.callback(driver.call, destructor, handle)
        return handle


def current_stream(like: Any) -> int:
    """Returns torch's current stream by a private call, since the public one takes longer than a kernel launch."""
    stream: int = sys.modules["torch"]._C._cuda_getCurrentRawStream(like.get_device())
    return stream


def is_capturing(like: Any, index: int) -> bool:
    """Tells whether torch's current stream is being captured into a CUDA graph. The default stream cannot be."""
    if not (stream := current_stream(like)):
        return False
    with cuda.current(index):
        return driver.is_capturing(Handle(stream))


def empty(like: Any, size: int) -> Any:
    """Allocates bytes with torch's allocator, which knows when the caller's stream is done with them."""
    torch = sys.modules["torch"]
    try:
        return like.new_empty(size, dtype=torch.uint8)
    except torch.OutOfMemoryError as error:
        raise RuntimeError("CUDA_ERROR_OUT_OF_MEMORY") from error


def _close_all(by_shapes: dict[Any, BoundCommands]) -> None:
    while by_shapes:
        by_shapes.popitem()[1].close()


def _release(cleanup: contextlib.ExitStack, by_shapes: dict[Any, BoundCommands], index: int) -> None:
    """Frees the driver's objects. After a device fault or a fork, the driver holds none and refuses every call."""
    with contextlib.suppress(RuntimeError, NoDeviceError), cuda.current(index), cleanup:
        _close_all(by_shapes)
