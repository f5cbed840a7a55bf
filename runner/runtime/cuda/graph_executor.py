"""Plays a program's commands, with the caller's tensors in place and on the caller's stream."""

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
from runner.runtime.cuda.commands import Commands
from runner.runtime.cuda.driver import Arena, Handle, offsets_of
from runner.runtime.cuda.recording import BoundCommands, Function

_KEPT_SHAPES = 64
_WAITS_FOR_ITS_INPUTS = "griddepcontrol.wait"
# The first version of CUDA whose graphs can hold a launch that starts before the one ahead of it has ended.
_OVERLAPS_IN_GRAPHS = (12, 3)


class CudaGraphExecutor:
    """Its calls must take turns. On the device they do too, whatever their streams, since they share scratch."""

    def __init__(
        self, commands: Commands, weights: Array, dtypes: Sequence[np.dtype[Any]], index: int, *, overlaps: bool = True
    ) -> None:
        """With `overlaps`, a kernel that can will get ready while the one before it still runs."""
        self._commands, self._dtypes, self._index = commands, dtypes, index
        self._recordings: dict[tuple[tuple[int, ...], ...], BoundCommands] = {}
        self._held = contextlib.ExitStack()
        self._scratch, self._staging, self._weights = Arena(), Arena(), Arena()
        for arena in (self._scratch, self._staging, self._weights):
            self._held.callback(arena.resize, 0)
        weakref.finalize(self, _release, self._held, self._recordings, index).atexit = False
        with cuda.current(index):
            self._stream = self._last_stream = self._keep(driver.new_stream(), "cuStreamDestroy_v2")
            self._done = self._keep(driver.new_event(), "cuEventDestroy_v2")
            self._functions = self._load(overlaps and cuda.driver_version() >= _OVERLAPS_IN_GRAPHS)
            self._held.callback(driver.call, "cuEventSynchronize", self._done)
            self._addresses = self._upload(weights)

    def invoke(self, shapes: tuple[tuple[int, ...], ...], inputs: Sequence[Any], like: Any) -> list[Any]:
        """With a tensor to be `like`, the results are torch's, and are ready when its current stream gets there."""
        with cuda.current(self._index):
            stream = self._stream if like is None else Handle(current_stream(like))
            if stream.value != self._last_stream.value:
                driver.call("cuStreamWaitEvent", stream, self._done, 0)
                self._last_stream = stream
            recording = self._recording_for(shapes)
            addresses = [x.data_ptr() if is_torch(x) else 0 for x in inputs]
            blocks = [] if like is None else [empty(like, size) for size in recording.result_bytes]
            try:
                if is_staged := like is None or not all(map(is_torch, inputs)):
                    self._stage(inputs, addresses, recording.result_bytes if like is None else (), stream)
                addresses += [block.data_ptr() for block in blocks]
                recording.play(addresses, stream)
                if like is None:
                    return self._download(recording, addresses[len(inputs) :], stream)
            finally:
                driver.call("cuEventRecord", self._done, stream)
            if is_staged:  # The caller may change its array as soon as we return.
                driver.call("cuStreamSynchronize", stream)
        return self._tensors(recording, blocks)

    def capture(self, shapes: tuple[tuple[int, ...], ...], inputs: Sequence[Any], like: Any) -> list[Any]:
        """Adds a call to the CUDA graph that the user is capturing on torch's current stream.

        That graph is launched at times that we do not see, so it gets scratch of its own, from its memory pool. Our
        event and our graphs are left out, because a capture may not depend on work that is outside it.
        """
        with cuda.current(self._index):
            recording = BoundCommands(self._commands, shapes)
            scratch, *blocks = (empty(like, size) for size in (recording.scratch_bytes, *recording.result_bytes))
            recording.bind(self._functions, self._addresses, scratch.data_ptr(), self._stream)
            recording.play([tensor.data_ptr() for tensor in (*inputs, *blocks)], Handle(current_stream(like)))
        return self._tensors(recording, blocks)

    def _tensors(self, recording: BoundCommands, blocks: Sequence[Any]) -> list[Any]:
        torch = sys.modules["torch"]
        return [
            blocks[block][start:stop].view(getattr(torch, name_of(dtype))).view(shape)
            for (block, start, stop, shape), dtype in zip(recording.results, self._dtypes, strict=True)
        ]

    def _recording_for(self, shapes: tuple[tuple[int, ...], ...]) -> BoundCommands:
        recordings = self._recordings
        if (recording := recordings.pop(shapes, None)) is None:
            recording = BoundCommands(self._commands, shapes)
            if recording.scratch_bytes > self._scratch.size:
                _forget(recordings)
                self._reserve(self._scratch, recording.scratch_bytes)
            elif len(recordings) == _KEPT_SHAPES:
                recordings.pop(next(iter(recordings))).close()
            recording.bind(self._functions, self._addresses, self._scratch.start, self._stream)
        recordings[shapes] = recording
        return recording

    def _stage(self, inputs: Sequence[Any], addresses: list[int], result_bytes: Sequence[int], stream: Handle) -> None:
        """Gives room on the device to the inputs that are the host's, and to results that will be."""
        *offsets, total = offsets_of([*(0 if is_torch(x) else x.nbytes for x in inputs), *result_bytes])
        self._reserve(self._staging, total)
        for n, x in enumerate(inputs):
            if not is_torch(x):
                addresses[n] = self._staging.start + offsets[n]
                driver.upload(addresses[n], x, stream)
        addresses += [self._staging.start + offset for offset in offsets[len(inputs) :]]

    def _download(self, recording: BoundCommands, blocks: Sequence[int], stream: Handle) -> list[Array]:
        arrays = []
        for (block, start, _, shape), dtype in zip(recording.results, self._dtypes, strict=True):
            arrays.append(np.empty(shape, dtype))
            driver.download(arrays[-1], blocks[block] + start, stream)
        driver.call("cuStreamSynchronize", stream)
        return arrays

    def _reserve(self, arena: Arena, size: int) -> None:
        if size > arena.size:
            driver.call("cuEventSynchronize", self._done)
            arena.resize(size)

    def _load(self, overlaps: bool) -> list[Function]:
        texts = self._commands.modules
        modules = [self._keep(driver.create("cuModuleLoadData", ptx.encode()), "cuModuleUnload") for ptx in texts]
        return [
            Function(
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

    def _keep(self, handle: Handle, destructor: str) -> Handle:
        self._held.callback(driver.call, destructor, handle)
        return handle


def current_stream(like: Any) -> int:
    """The public `torch.cuda.current_stream` takes longer than a launch."""
    stream: int = sys.modules["torch"]._C._cuda_getCurrentRawStream(like.get_device())
    return stream


def is_capturing(like: Any, index: int) -> bool:
    """Whether torch's current stream is being captured into a CUDA graph. The default stream cannot be."""
    if not (stream := current_stream(like)):
        return False
    with cuda.current(index):
        return driver.is_capturing(Handle(stream))


def empty(like: Any, size: int) -> Any:
    """From torch's allocator, which knows when the caller's stream is done with it."""
    torch = sys.modules["torch"]
    try:
        return like.new_empty(size, dtype=torch.uint8)
    except torch.OutOfMemoryError as error:
        raise RuntimeError("CUDA_ERROR_OUT_OF_MEMORY") from error


def _forget(recordings: dict[Any, BoundCommands]) -> None:
    while recordings:
        recordings.popitem()[1].close()


def _release(held: contextlib.ExitStack, recordings: dict[Any, BoundCommands], index: int) -> None:
    """After a fault on the device, or in a forked child, the driver refuses every call, and holds nothing."""
    with contextlib.suppress(RuntimeError, NoDeviceError), cuda.current(index), held:
        _forget(recordings)
