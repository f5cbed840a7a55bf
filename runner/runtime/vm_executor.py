"""Runs a program in IREE's virtual machine."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from runner.core.interface import tensorfile
from runner.core.interface.arrays import Array
from runner.runtime import cores, devices, transfers
from runner.runtime.artifact import WEIGHTS_SCOPE
from runner.runtime.binding import iree
from runner.runtime.function import Function, Shapes
from runner.runtime.scheduling import Slot
from runner.runtime.state import DeviceArray

OnTrace = Callable[[str, list[Any]], None]
"""Such a callback receives the label and the buffer views of each trace op in the program."""


class VmExecutor:
    """Holds a program and its weights in IREE's VM. The caller must not make two calls at once."""

    def __init__(
        self, module: Any, weights: Array, functions: Iterable[Function], slot: Slot, on_trace: OnTrace | None
    ) -> None:
        instance, device, settings = devices.vm_instance(), devices.get(*slot), slot[0]
        index = iree.ParameterIndex()
        for spec, region in tensorfile.regions(weights).items():
            index.add_buffer(spec.name, region)
        parameters = iree.create_io_parameters_module(instance, index.create_provider(scope=WEIGHTS_SCOPE))
        hal = iree.create_hal_module(instance, device, debug_sink=on_trace and iree.HalModuleDebugSink(on_trace))
        self._transfer = transfers.for_device(settings.driver, settings.index or 0, device)
        with self._transfer.active():
            vm = iree.VmContext(instance, [parameters, hal, module])
        has_workers = settings.driver == "local-task"
        self._call = functools.partial(cores.without_preempting, vm.invoke) if has_workers else vm.invoke
        self._entry_points = {function: module.lookup_function(function.name) for function in functions}
        self._settings = settings
        # The device outlives its models, and would keep their buffers cached for ever.
        weakref.finalize(self, self._transfer.trim).atexit = False

    def invoke(self, function: Function, shapes: Shapes, inputs: Sequence[Any], like: Any) -> list[Any]:
        with self._transfer.active():
            return self._invoke(function, shapes, inputs, like)

    def _invoke(self, function: Function, shapes: Shapes, inputs: Sequence[Any], like: Any) -> list[Any]:
        """Makes the call. As a method of its own, it frees its buffers before the caller's `active` block ends."""
        transfer = self._transfer
        arguments, results = iree.VmVariantList(len(inputs)), iree.VmVariantList(len(function.result_dtypes))
        for array, shape, element_type in zip(inputs, shapes, function.element_types, strict=True):
            if type(array) is DeviceArray:
                arguments.push_ref(array.ref)
            else:
                arguments.push_ref(iree.HalBufferView(transfer.send(array), shape, element_type).ref)
        self._call(self._entry_points[function], arguments, results)
        views = ((results.get_as_object(n, iree.HalBufferView), n) for n in range(len(function.result_dtypes)))
        return [
            DeviceArray(view, function.result_dtypes[n], self._settings)
            if n in function.state_results
            else transfer.receive(view, function.result_dtypes[n], like)
            for view, n in views
        ]
