"""Holds the tensors that stay on a device between calls, such as a key-value cache or a buffer that a model changes."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from runner.core.interface.arrays import Array, aligned
from runner.core.interface.dtypes import DTYPES, name_of
from runner.runtime import devices, transfers
from runner.runtime.binding import iree
from runner.runtime.devices import DeviceSettings


class DeviceArray:
    """Owns one of IREE's buffers, which a call can read and write without any copy."""

    def __init__(self, view: Any, dtype: np.dtype[Any], settings: DeviceSettings, memory: Array | None = None) -> None:
        self.view, self.ref, self.shape, self.dtype = view, view.ref, tuple(view.shape), dtype
        self._settings, self._memory = settings, memory  # IREE does not keep the memory that it is lent alive.

    @classmethod
    def of(cls, array: Array, settings: DeviceSettings) -> DeviceArray:
        """Moves an array to the device. On the CPU its memory is used in place, so the caller must give it up."""
        transfer, array = _transfer_to(settings), aligned(array)
        with transfer.active():
            view = iree.HalBufferView(transfer.send(array), array.shape, element_type(name_of(array.dtype)))
        return cls(view, array.dtype, settings, array if settings.index is None else None)

    def numpy(self) -> Array:
        """Returns the values. On the CPU they are a view, which a later call may change."""
        if self._memory is not None:
            return self._memory
        transfer = _transfer_to(self._settings)
        with transfer.active():
            return transfer.receive(self.view, self.dtype)


State: TypeAlias = dict[str, DeviceArray]
"""A state holds tensors by their names in a signature. Two calls must not use the same one at once."""


def element_type(dtype: str) -> int:
    return int(getattr(iree.HalElementType, DTYPES[dtype].iree))


def _transfer_to(settings: DeviceSettings) -> transfers.InPlace:
    return transfers.for_device(settings.driver, settings.index or 0, devices.get(settings))
