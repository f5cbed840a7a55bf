"""Loads a program and its weights on a device, and calls it with arrays."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from runner.core.interface.arrays import Array, is_torch, to_numpy, to_torch
from runner.core.interface.signature import Signature
from runner.core.targets.faults import device_error
from runner.errors import BuildError, RunnerError, UsageError
from runner.runtime import contents, devices, transfers
from runner.runtime.artifact import ENTRY_POINT
from runner.runtime.binding import iree, keep_forever, status_of
from runner.runtime.cuda.commands import ATTRIBUTE, Commands
from runner.runtime.cuda.graph_executor import CudaGraphExecutor, is_capturing
from runner.runtime.function import Function, Shapes
from runner.runtime.generation import decoder
from runner.runtime.pool import ConcurrentPool, Executor, SerialPool
from runner.runtime.scheduling import Slot
from runner.runtime.state import DeviceArray, State
from runner.runtime.vm_executor import OnTrace, VmExecutor

_IREE_ERRORS = (RuntimeError, ValueError, IndexError)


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
        self.settings, self.signature = settings, signature
        self._program = contents.read(program)
        self._weights = contents.mapped(weights) if maps_weights else contents.read(weights, settings.numa_node)
        functions = signature.functions or signature.stages or {ENTRY_POINT: signature}
        self.functions = {name: Function(name, own) for name, own in functions.items()}
        load = functools.partial(_load, self._program, self._weights, [*self.functions.values()], on_trace)
        if signature.host_code:
            self.functions[ENTRY_POINT] = Function(ENTRY_POINT, signature)
        self._new_pool = functools.partial(ConcurrentPool if settings.index is None else SerialPool, settings, load)
        self._pool: ConcurrentPool | SerialPool | None = self._new_pool()
        _sessions.add(self)

    def run(self, arrays: Sequence[Any], name: str = ENTRY_POINT) -> list[Any]:
        """Maps all of a signature's inputs to all of its outputs. Any state is passed in and read back as copies.

        The inputs may be followed by values for the signature's cut points, as in `HostCode.run`.
        """
        if (code := self.signature.host_code) and len(arrays) > len(self.signature.inputs) and name == ENTRY_POINT:
            return code.run(arrays, self._call_stage)
        if name not in self.functions:
            self.signature.dimensions_of([array.shape for array in arrays])
            return [decoder.score(self, arrays)]
        if not (signature := self.functions[name].signature).state:
            return self.call(name, arrays, {})
        pairs = zip(signature.inputs, arrays, strict=True)
        state = {spec.name: self.upload(to_numpy(x).copy()) for spec, x in pairs if spec.name in signature.state}
        outputs = self.call(name, arrays[: len(signature.own_inputs)], state)
        return [*outputs, *(state[spec.name].numpy() for spec in signature.outputs[len(outputs) :])]

    def call(self, name: str, arrays: Sequence[Any], state: State) -> list[Any]:
        """Checks the inputs and runs one function, which reads and updates `state`.

        On cuda, torch tensors on this device give torch outputs there.
        """
        function = self.functions[name]
        held = [state[key] for key in function.state_inputs]
        function.check_shapes(shapes := tuple([tuple(array.shape) for array in (*arrays, *held)]))
        like = next(filter(is_torch, arrays), None) if self.settings.driver == "cuda" else None
        if function.signature.host_code:
            return self._call_stages(function, arrays, state, like)
        pool = self._pool = self._pool or self._new_pool()
        is_captured = like is not None and is_capturing(like, self.settings.index or 0)
        invoke = self._capturing(arrays) if is_captured else pool.invoke
        inputs, guards = function.checked(arrays), function.signature.guards
        try:
            outputs = invoke(function, shapes, inputs + held, like)
        except _IREE_ERRORS as error:
            raise _error("The compiled program failed", error, self.settings) from error
        guard_values = [outputs.pop() for _ in guards][::-1]
        for guard, values in zip(guards, guard_values, strict=True):
            guard.check(*values.tolist())
        for key in reversed(function.state_results.values()):
            state[key] = outputs.pop()
        on_gpu = () if like is None else tuple(map(is_torch, inputs))
        if (aliased := function.aliased.get(on_gpu)) is None:
            aliased = transfers.overlapping(outputs, [*inputs, self._program, self._weights])
            if all(all(output.shape) for output in outputs):  # An empty result shows nothing of later ones.
                function.aliased[on_gpu] = aliased
        for n in aliased:
            outputs[n] = outputs[n].copy() if like is None else outputs[n].clone()
        return outputs

    def upload(self, array: Array) -> DeviceArray:
        """Makes an array ready to be state. The caller must not use it afterwards."""
        return DeviceArray.of(array, self.settings)

    def _call_stages(self, function: Function, arrays: Sequence[Any], state: State, like: Any) -> list[Any]:
        """Runs a model's host code. The tensors between its stages are on the host, whatever the device is."""
        signature = function.signature
        assert signature.host_code
        if like is not None and is_capturing(like, self.settings.index or 0):
            raise _not_capturable("its sizes or its control flow depend on its data")
        inputs = function.checked([*map(to_numpy, arrays)]) + [state[key].numpy() for key in function.state_inputs]
        outputs = signature.host_code.run(inputs, self._call_stage)
        for n in transfers.overlapping(outputs, inputs):
            outputs[n] = outputs[n].copy()
        for key in reversed(function.state_results.values()):
            state[key] = self.upload(outputs.pop())
        return outputs if like is None else [to_torch(output).to(like.device) for output in outputs]

    def _call_stage(self, name: str, arrays: Sequence[Array]) -> list[Array]:
        return self.call(name, arrays, {})

    def _capturing(self, arrays: Sequence[Any]) -> Callable[[Function, Shapes, list[Any], Any], list[Any]]:
        """Raises if the call needs the host, because the user's CUDA graph repeats only the work on the stream."""
        pool = self._pool
        if not isinstance(pool, SerialPool) or not isinstance(pool.executor, CudaGraphExecutor):
            reason = "IREE's runtime runs it, on a stream of its own"
        elif not all(map(is_torch, arrays)):
            reason = "some of its inputs are not on the GPU"
        elif self.signature.guards or any(spec.indexes or spec.fixed for spec in self.signature.inputs):
            reason = "each call checks values, such as token ids, on the host"
        else:
            return pool.capture
        raise _not_capturable(reason)


def _not_capturable(reason: str) -> UsageError:
    return UsageError(f"The model cannot be captured in a CUDA graph: {reason}.\nCall it outside the capture.")


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def _after_fork() -> None:
    for session in _sessions:
        keep_forever(session._pool)  # Destroying its executors would wait for the parent's worker threads.
        session._pool = None


os.register_at_fork(after_in_child=_after_fork)


def _load(
    program: Array, weights: Array, functions: Sequence[Function], on_trace: OnTrace | None, slot: Slot
) -> Executor:
    settings, first = slot[0], functions[0]
    try:
        module = iree.VmModule.wrap_buffer(devices.vm_instance(), program)
        may_replay = settings.plays and not any(function.signature.state for function in functions)
        if may_replay and (commands := module.lookup_function(first.name).reflection.get(ATTRIBUTE)):
            decoded, index = Commands.decode(commands), settings.index or 0
            return CudaGraphExecutor(decoded, weights, first.result_dtypes, index, overlaps=settings.overlaps)
        return VmExecutor(module, weights, functions, slot, on_trace)
    except _IREE_ERRORS as error:
        raise _error("IREE could not load the compiled program", error, settings) from error


def _error(what: str, error: Exception, settings: devices.DeviceSettings) -> RunnerError:
    return device_error(str(error), settings.name) or BuildError(f"{what}: {status_of(error)}")
