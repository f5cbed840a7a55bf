"""A program in IREE's virtual machine."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from runner.core.interface import tensorfile
from runner.core.interface.arrays import Array
from runner.core.interface.dtypes import DTYPES
from runner.core.interface.signature import Signature
from runner.runtime import devices, transfers
from runner.runtime.artifact import ENTRY_POINT, WEIGHTS_SCOPE
from runner.runtime.binding import iree

OnTrace = Callable[[str, list[Any]], None]
"""Takes the label and the buffer views of each trace op in the program."""


class VmExecutor:
    """Its calls must take turns."""

    def __init__(
        self,
        module: Any,
        weights: Array,
        signature: Signature,
        dtypes: Sequence[np.dtype[Any]],
        settings: devices.DeviceSettings,
        on_trace: OnTrace | None,
    ) -> None:
        instance, device = devices.vm_instance(), devices.get(settings)
        index = iree.ParameterIndex()
        for spec, region in tensorfile.regions(weights).items():
            index.add_buffer(spec.name, region)
        parameters = iree.create_io_parameters_module(instance, index.create_provider(scope=WEIGHTS_SCOPE))
        hal = iree.create_hal_module(instance, device, debug_sink=on_trace and iree.HalModuleDebugSink(on_trace))
        self._port = transfers.for_device(settings.driver, settings.index or 0, device)
        with self._port.turn():
            self._vm = iree.VmContext(instance, [parameters, hal, module])
        self._function, self._dtypes = module.lookup_function(ENTRY_POINT), dtypes
        self._elements = [int(getattr(iree.HalElementType, DTYPES[spec.dtype].iree)) for spec in signature.inputs]
        # The device outlives its models, and would keep their buffers cached for ever.
        weakref.finalize(self, self._port.trim).atexit = False

    def invoke(self, shapes: Sequence[Sequence[int]], inputs: Sequence[Any], like: Any) -> list[Any]:
        with self._port.turn():
            return self._invoke(shapes, inputs, like)

    def _invoke(self, shapes: Sequence[Sequence[int]], inputs: Sequence[Any], like: Any) -> list[Any]:
        """Its buffers are let go of as it returns, which is still within the turn."""
        port, arguments, results = self._port, iree.VmVariantList(len(inputs)), iree.VmVariantList(len(self._dtypes))
        for array, shape, element in zip(inputs, shapes, self._elements, strict=True):
            arguments.push_ref(iree.HalBufferView(port.send(array), shape, element).ref)
        self._vm.invoke(self._function, arguments, results)
        return [
            port.receive(results.get_as_object(n, iree.HalBufferView), dtype, like)
            for n, dtype in enumerate(self._dtypes)
        ]
