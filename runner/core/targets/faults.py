"""Tells a fault of a GPU or of its driver from a fault of the program that was running on it.

No other recipe would avoid a device's fault, and it may be temporary, so it ends a build and is never cached.
"""

from __future__ import annotations

import re

from runner.errors import DeviceBusyError, DeviceError, OutOfDeviceMemoryError

# Each pattern matches error names from cuda.h or vulkan_core.h, and maps to the class to raise and its message.
_FAULTS: dict[str, tuple[type[DeviceError], str]] = {
    r"OUT_OF_\w*MEMORY": (
        OutOfDeviceMemoryError,
        "{device} is out of memory.\nFree some, or use a smaller batch or --dtype float16.",
    ),
    r"DEVICES?_UNAVAILABLE|CONTEXT_ALREADY_IN_USE|MPS_MAX_\w+": (
        DeviceBusyError,
        "{device} is busy ({error}).\nSee its compute mode and its processes in nvidia-smi, or choose another device.",
    ),
    r"UNSUPPORTED_PTX_VERSION|INCOMPATIBLE_DRIVER|CALL_REQUIRES_NEWER_DRIVER": (
        DeviceError,
        "The driver of {device} is too old for this program ({error}).\nUpgrade the driver.",
    ),
    r"JIT_COMPILER_NOT_FOUND|JIT_COMPILATION_DISABLED": (
        DeviceError,
        "The driver of {device} cannot compile PTX ({error}).\n"
        "Check that libnvidia-ptxjitcompiler is installed, and that CUDA_DISABLE_PTX_JIT is not set.",
    ),
    r"(ECC|NVLINK)_UNCORRECTABLE|SYSTEM_(NOT_READY|DRIVER_MISMATCH)|DEVICE_NOT_LICENSED|NO_DEVICE|MPS_\w+"
    r"|COMPAT_NOT_SUPPORTED_ON_DEVICE|STUB_LIBRARY|OPERATING_SYSTEM|NOT_INITIALIZED": (
        DeviceError,
        "{device} or its driver is out of order ({error}).\nCheck nvidia-smi, or choose another device.",
    ),
}


def device_error(failure: str, device: str) -> DeviceError | None:
    """Returns the error to raise if the text of a failure names a fault of the device or of its driver."""
    for pattern, (kind, message) in _FAULTS.items():
        if found := re.search(rf"\b(CUDA|VK)_ERROR_({pattern})\b", failure):
            return kind(message.format(device=device, error=found[0]))
    return None
