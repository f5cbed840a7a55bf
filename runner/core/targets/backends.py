"""Finds the back end that knows a device's or a target's name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from runner.core.targets import cpu, cuda, vulkan
from runner.core.targets.gpu import Gpu, NoDeviceError, pick
from runner.core.targets.target import Target

GPUS: Mapping[str, Callable[[], tuple[Gpu, ...]]] = {"cuda": cuda.gpus, "vulkan": vulkan.gpus}

_STORED = {"cuda": cuda.CudaTarget, "vulkan": vulkan.VulkanTarget}


def find_gpu(backend: str, index: int | None) -> Gpu:
    return pick(GPUS[backend](), index)


def why_no_device(backend: str, index: int | None) -> str | None:
    try:
        if backend in GPUS:
            find_gpu(backend, index)
    except NoDeviceError as error:
        return error.reason
    return None


def gpu_target(name: str) -> Target | None:
    return cuda.named(name) or vulkan.named(name)


def decode(kind: type[Any], stored: Any) -> Target:
    """Decodes a stored `Target`. It is a hook for msgspec."""
    architecture = stored.get("architecture") if isinstance(stored, dict) else None
    target: Target = msgspec.convert(stored, _STORED.get(str(architecture), cpu.CpuTarget))
    return target
