"""A program and its weights, loaded on a device: arrays in, arrays out."""

from __future__ import annotations

import functools
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runner.errors import BuildError, UsageError
from runner.interface import tensorfile
from runner.interface.arrays import Array, aligned, as_bytes
from runner.interface.dtypes import DTYPES, numpy_dtype
from runner.interface.signature import Signature, TensorSpec
from runner.runtime import devices
from runner.runtime.artifact import ENTRY_POINT, WEIGHTS_SCOPE
from runner.runtime.binding import iree, keep_forever, status_of

_MEMORY = int(iree.MemoryType.HOST_LOCAL) | int(iree.MemoryType.DEVICE_VISIBLE)
_USAGE = int(iree.BufferUsage.DEFAULT) | int(iree.BufferUsage.MAPPING)
_EXTREMES = np.dtype(np.int64)

OnTrace = Callable[[str, list[Any]], None]
"""Takes the label and the buffer views of each trace op in the program."""


class Session:
    """Safe to call from several threads, which take turns, and from a forked child."""

    def __init__(
        self,
        program: Path,
        weights: Path,
        signature: Signature,
        settings: devices.DeviceSettings,
        on_trace: OnTrace | None = None,
    ) -> None:
        self.settings, self._on_trace = settings, on_trace
        self._signature = signature
        self._program, self._weights = _read(program), _read(weights)
        self._inputs = [(spec, numpy_dtype(spec.dtype), _element_type(spec)) for spec in signature.inputs]
        self._outputs = [numpy_dtype(spec.dtype) for spec in signature.outputs] + [_EXTREMES] * len(signature.guards)
        self._check_shapes = functools.lru_cache(1024)(signature.dimensions_of)
        self._borrowed: list[int] | None = None
        self._lock = threading.Lock()
        self._context: _Context | None = self._load()
        _sessions.add(self)

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        self._check_shapes(tuple([array.shape for array in arrays]))
        inputs = [_checked(array, spec, dtype) for array, (spec, dtype, _) in zip(arrays, self._inputs, strict=True)]
        with self._lock:
            context = self._context = self._context or self._load()
            arguments, results = iree.VmVariantList(len(inputs)), iree.VmVariantList(len(self._outputs))
            for array, (_, _, element_type) in zip(inputs, self._inputs, strict=True):
                memory = array if array.dtype.kind != "V" else as_bytes(array)
                buffer = context.allocator.import_host_allocation(memory, _MEMORY, _USAGE)
                arguments.push_ref(iree.HalBufferView(buffer, array.shape, element_type).ref)
            try:
                context.vm.invoke(context.function, arguments, results)
            except (RuntimeError, ValueError, IndexError) as error:
                raise BuildError(f"The compiled program failed: {status_of(error)}") from error
        views = [results.get_as_object(n, iree.HalBufferView) for n in range(len(self._outputs))]
        outputs = [view.map().asarray(view.shape, dtype) for view, dtype in zip(views, self._outputs, strict=True)]
        if self._borrowed is None:
            self._borrowed = _overlapping(outputs, [*inputs, self._program, self._weights])
        for n in self._borrowed:
            outputs[n] = outputs[n].copy()
        for guard in reversed(self._signature.guards):
            guard.check(*outputs.pop().tolist())
        return outputs

    def _load(self) -> _Context:
        try:
            return _Context(self._program, self._weights, devices.get(self.settings), self._on_trace)
        except (RuntimeError, ValueError, IndexError) as error:
            raise BuildError(f"IREE could not load the compiled program: {status_of(error)}") from error

    def _reset_after_fork(self) -> None:
        keep_forever(self._context)  # Destroying it would wait for the parent's workers.
        self._lock, self._context = threading.Lock(), None


class _Context:
    def __init__(self, program: Array, weights: Array, device: Any, on_trace: OnTrace | None) -> None:
        instance = devices.vm_instance()
        index = iree.ParameterIndex()
        for spec, region in tensorfile.regions(weights).items():
            index.add_buffer(spec.name, region)
        module = iree.VmModule.wrap_buffer(instance, program)
        parameters = iree.create_io_parameters_module(instance, index.create_provider(scope=WEIGHTS_SCOPE))
        hal = iree.create_hal_module(instance, device, debug_sink=on_trace and iree.HalModuleDebugSink(on_trace))
        self.vm = iree.VmContext(instance, [parameters, hal, module])
        self.function = module.lookup_function(ENTRY_POINT)
        self.allocator = device.allocator
        # The device outlives its models, and would keep their buffers cached for ever.
        weakref.finalize(self, self.allocator.trim).atexit = False


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def _after_fork() -> None:
    for session in _sessions:
        session._reset_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _read(path: Path) -> Array:
    """A file in aligned memory of our own, in huge pages where the system has them.

    Mapping the file would be lazier, but anyone who then overwrote it would crash this process.
    """
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            memory.madvise(mmap.MADV_HUGEPAGE)
        content, filled = np.frombuffer(memory, np.uint8), 0
        while filled < size:
            if not (count := file.readinto(content[filled:].data)):
                raise BuildError(f"{path} was cut short while it was being read.\nTry again.")
            filled += count
    return content


def _element_type(spec: TensorSpec) -> int:
    return int(getattr(iree.HalElementType, DTYPES[spec.dtype].iree))


def _checked(array: Array, spec: TensorSpec, dtype: np.dtype[Any]) -> Array:
    if array.dtype != dtype:
        if array.dtype.newbyteorder("=") != dtype:
            raise UsageError(
                f"`{spec.name}` is {array.dtype.name}, and the model was compiled for {spec.dtype}.\n"
                "Convert it, or compile the model again with an example of that dtype."
            )
        array = array.astype(dtype)
    if spec.fixed and str(array.tolist()) != spec.fixed:
        raise UsageError(
            f"`{spec.name}` was fixed at {spec.fixed} when the model was compiled, and is now {array.tolist()}.\n"
            "Compile the model again with that value."
        )
    if spec.indexes and array.size:
        spec.indexes.check(int(array.min()), int(array.max()), subject=f"`{spec.name}`")
    return aligned(array)


def _overlapping(outputs: Sequence[Array], others: Sequence[Array]) -> list[int]:
    """The outputs that IREE passed through rather than computed. The caller must get copies of those."""
    return [
        n
        for n, output in enumerate(outputs)
        if any(np.may_share_memory(output, other) for other in (*others, *outputs[:n]))
    ]
