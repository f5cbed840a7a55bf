"""Loads a program and its weights on a device, and calls it with arrays."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runner.core.interface.arrays import Array, aligned, is_torch, to_numpy
from runner.core.interface.dtypes import name_of, numpy_dtype
from runner.core.interface.signature import Signature, TensorSpec
from runner.core.targets.faults import device_error
from runner.errors import BuildError, RunnerError, UsageError
from runner.runtime import contents, devices, transfers
from runner.runtime.artifact import ENTRY_POINT
from runner.runtime.binding import iree, keep_forever, status_of
from runner.runtime.cuda.commands import ATTRIBUTE, Commands
from runner.runtime.cuda.graph_executor import CudaGraphExecutor, is_capturing
from runner.runtime.pool import ConcurrentPool, Executor, SerialPool, Shapes
from runner.runtime.scheduling import Slot
from runner.runtime.vm_executor import OnTrace, VmExecutor

_IREE_ERRORS = (RuntimeError, ValueError, IndexError)
_GUARD_DTYPE = np.dtype(np.int64)


class Session:
    """Holds one program and its weights, and checks each call. Any thread may call it, and so may a forked child."""

    def __init__(
        self,
        program: Path,
        weights: Path,
        signature: Signature,
        settings: devices.DeviceSettings,
        on_trace: OnTrace | None = None,
        *,
        maps_weights: bool = False,
    ) -> None:
        self.settings, self._signature = settings, signature
        self._program = contents.read(program)
        self._weights = contents.mapped(weights) if maps_weights else contents.read(weights, settings.numa_node)
        self._inputs = [(spec, numpy_dtype(spec.dtype)) for spec in signature.inputs]
        self.check_shapes = functools.lru_cache(1024)(signature.dimensions_of)
        self._aliased: dict[tuple[bool, ...], list[int]] = {}
        load = functools.partial(_load, self._program, self._weights, signature, on_trace)
        self._new_pool = functools.partial(ConcurrentPool if settings.index is None else SerialPool, settings, load)
        self._pool: ConcurrentPool | SerialPool | None = self._new_pool()
        _sessions.add(self)

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        """Checks the inputs and runs the program. On cuda, torch tensors on this device give torch outputs there."""
        self.check_shapes(shapes := tuple([tuple(array.shape) for array in arrays]))
        like = next(filter(is_torch, arrays), None) if self.settings.driver == "cuda" else None
        pool = self._pool = self._pool or self._new_pool()
        is_captured = like is not None and is_capturing(like, self.settings.index or 0)
        invoke = self._capturing(arrays) if is_captured else pool.invoke
        inputs = [_checked(array, spec, dtype) for array, (spec, dtype) in zip(arrays, self._inputs, strict=True)]
        try:
            outputs = invoke(shapes, inputs, like)
        except _IREE_ERRORS as error:
            raise _error("The compiled program failed", error, self.settings) from error
        guard_values = [outputs.pop() for _ in self._signature.guards][::-1]
        on_gpu = () if like is None else tuple(map(is_torch, inputs))
        if (aliased := self._aliased.get(on_gpu)) is None:
            aliased = self._aliased[on_gpu] = transfers.overlapping(outputs, [*inputs, self._program, self._weights])
        for n in aliased:
            outputs[n] = outputs[n].copy() if like is None else outputs[n].clone()
        for guard, values in zip(self._signature.guards, guard_values, strict=True):
            guard.check(*values.tolist())
        return outputs

    def _capturing(self, arrays: Sequence[Any]) -> Callable[[Shapes, list[Any], Any], list[Any]]:
        """Raises if the call needs the host, because the user's CUDA graph repeats only the work on the stream."""
        pool = self._pool
        if not isinstance(pool, SerialPool) or not isinstance(pool.executor, CudaGraphExecutor):
            reason = "IREE's runtime runs it, on a stream of its own"
        elif not all(map(is_torch, arrays)):
            reason = "some of its inputs are not on the GPU"
        elif self._signature.guards or any(spec.indexes or spec.fixed for spec in self._signature.inputs):
            reason = "each call checks values, such as token ids, on the host"
        else:
            return pool.capture
        raise UsageError(f"The model cannot be captured in a CUDA graph: {reason}.\nCall it outside the capture.")


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def _after_fork() -> None:
    for session in _sessions:
        keep_forever(session._pool)  # Destroying its executors would wait for the parent's worker threads.
        session._pool = None


os.register_at_fork(after_in_child=_after_fork)


def _load(program: Array, weights: Array, signature: Signature, on_trace: OnTrace | None, slot: Slot) -> Executor:
    dtypes = [numpy_dtype(spec.dtype) for spec in signature.outputs] + [_GUARD_DTYPE] * len(signature.guards)
    settings = slot[0]
    try:
        module = iree.VmModule.wrap_buffer(devices.vm_instance(), program)
        if settings.plays and (commands := module.lookup_function(ENTRY_POINT).reflection.get(ATTRIBUTE)):
            decoded, index = Commands.decode(commands), settings.index or 0
            return CudaGraphExecutor(decoded, weights, dtypes, index, overlaps=settings.overlaps)
        return VmExecutor(module, weights, signature, dtypes, slot, on_trace)
    except _IREE_ERRORS as error:
        raise _error("IREE could not load the compiled program", error, settings) from error


def _error(what: str, error: Exception, settings: devices.DeviceSettings) -> RunnerError:
    return device_error(str(error), settings.name) or BuildError(f"{what}: {status_of(error)}")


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
