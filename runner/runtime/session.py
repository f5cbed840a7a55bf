"""Loads a program and its weights on a device, and calls it with arrays."""

from __future__ import annotations

import functools
import mmap
import os
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runner.core.interface.arrays import Array, aligned, is_torch, to_numpy
from runner.core.interface.dtypes import name_of, numpy_dtype
from runner.core.interface.signature import Signature, TensorSpec
from runner.core.targets.faults import device_error
from runner.errors import BuildError, RunnerError, UsageError
from runner.runtime import devices, numa, transfers
from runner.runtime.artifact import ENTRY_POINT
from runner.runtime.binding import iree, keep_forever, status_of
from runner.runtime.cuda.commands import ATTRIBUTE, Commands
from runner.runtime.cuda.graph_executor import CudaGraphExecutor, is_capturing
from runner.runtime.vm_executor import OnTrace, VmExecutor

_GUARD_DTYPE = np.dtype(np.int64)


class Session:
    """Runs one program. Calls from several threads are serialized, and a forked child may call it too."""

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
        self._program, self._weights = _read(program), _read(weights, settings.numa_node)
        self._inputs = [(spec, numpy_dtype(spec.dtype)) for spec in signature.inputs]
        self._check_shapes = functools.lru_cache(1024)(signature.dimensions_of)
        self._aliased: dict[tuple[bool, ...], list[int]] = {}
        self._lock = threading.Lock()
        self._executor: VmExecutor | CudaGraphExecutor | None = self._load()
        _sessions.add(self)

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        """Checks the inputs and runs the program. On cuda, torch tensors on this device give torch outputs there."""
        self._check_shapes(shapes := tuple([tuple(array.shape) for array in arrays]))
        like = next(filter(is_torch, arrays), None) if self.settings.driver == "cuda" else None
        is_captured = like is not None and is_capturing(like, self.settings.index or 0)
        invoke = self._executor_for_capture(arrays).capture if is_captured else None
        inputs = [_checked(array, spec, dtype) for array, (spec, dtype) in zip(arrays, self._inputs, strict=True)]
        with self._lock:
            executor = self._executor = self._executor or self._load()
            try:
                outputs = (invoke or executor.invoke)(shapes, inputs, like)
            except (RuntimeError, ValueError, IndexError) as error:
                raise self._error("The compiled program failed", error) from error
        guard_values = [outputs.pop() for _ in self._signature.guards][::-1]
        on_gpu = () if like is None else tuple(map(is_torch, inputs))
        if (aliased := self._aliased.get(on_gpu)) is None:
            aliased = self._aliased[on_gpu] = transfers.overlapping(outputs, [*inputs, self._program, self._weights])
        for n in aliased:
            outputs[n] = outputs[n].copy() if like is None else outputs[n].clone()
        for guard, values in zip(self._signature.guards, guard_values, strict=True):
            guard.check(*values.tolist())
        return outputs

    def _executor_for_capture(self, arrays: Sequence[Any]) -> CudaGraphExecutor:
        """Raises if the call needs the host, because the user's CUDA graph repeats only the work on the stream."""
        if not isinstance(self._executor, CudaGraphExecutor):
            reason = "IREE's runtime runs it, on a stream of its own"
        elif not all(map(is_torch, arrays)):
            reason = "some of its inputs are not on the GPU"
        elif self._signature.guards or any(spec.indexes or spec.fixed for spec in self._signature.inputs):
            reason = "each call checks values, such as token ids, on the host"
        else:
            return self._executor
        raise UsageError(f"The model cannot be captured in a CUDA graph: {reason}.\nCall it outside the capture.")

    def _load(self) -> VmExecutor | CudaGraphExecutor:
        dtypes = [numpy_dtype(spec.dtype) for spec in self._signature.outputs]
        dtypes += [_GUARD_DTYPE] * len(self._signature.guards)
        settings = self.settings
        try:
            module = iree.VmModule.wrap_buffer(devices.vm_instance(), self._program)
            if settings.plays and (commands := module.lookup_function(ENTRY_POINT).reflection.get(ATTRIBUTE)):
                decoded, index = Commands.decode(commands), settings.index or 0
                return CudaGraphExecutor(decoded, self._weights, dtypes, index, overlaps=settings.overlaps)
            return VmExecutor(module, self._weights, self._signature, dtypes, settings, self._on_trace)
        except (RuntimeError, ValueError, IndexError) as error:
            raise self._error("IREE could not load the compiled program", error) from error

    def _error(self, what: str, error: Exception) -> RunnerError:
        return device_error(str(error), self.settings.name) or BuildError(f"{what}: {status_of(error)}")


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def _after_fork() -> None:
    for session in _sessions:
        keep_forever(session._executor)  # Destroying it would wait for the parent's worker threads.
        session._lock, session._executor = threading.Lock(), None


os.register_at_fork(after_in_child=_after_fork)


def _read(path: Path, numa_node: int | None = None) -> Array:
    """Reads a file into aligned private memory, with huge pages where the system has them.

    Mapping the file would save the copy, but anyone who then overwrote the file would crash this process.
    """
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            memory.madvise(mmap.MADV_HUGEPAGE)
        content, filled = np.frombuffer(memory, np.uint8), 0
        if numa_node is not None:
            numa.bind(content, numa_node)
        while filled < size:
            if not (count := file.readinto(content[filled:].data)):
                raise BuildError(f"{path} was cut short while it was being read.\nTry again.")
            filled += count
    return content


def _checked(array: Any, spec: TensorSpec, dtype: np.dtype[Any]) -> Any:
    is_array = isinstance(array, np.ndarray)
    if not is_array or array.dtype != dtype:
        if name_of(array.dtype) != spec.dtype:
            raise UsageError(
                f"`{spec.name}` is {name_of(array.dtype)}, and the model was compiled for {spec.dtype}.\n"
                "Convert it, or compile the model again with an example of that dtype."
            )
        array = array.astype(dtype) if is_array else array
    if spec.fixed and str(array.tolist()) != spec.fixed:
        raise UsageError(
            f"`{spec.name}` was fixed at {spec.fixed} when the model was compiled, and is now {array.tolist()}.\n"
            "Compile the model again with that value."
        )
    if spec.indexes and all(array.shape):
        values = array if is_array else to_numpy(array)
        spec.indexes.check(int(values.min()), int(values.max()), what=f"`{spec.name}`")
    return aligned(array) if is_array else transfers.dense(array)
