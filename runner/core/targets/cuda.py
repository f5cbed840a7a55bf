"""Finds NVIDIA's GPUs through the CUDA driver, and defines their targets."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from runner.core.targets.faults import device_error
from runner.core.targets.gpu import Gpu, NoDeviceError, pick
from runner.core.targets.target import Target
from runner.errors import DeviceError

DEVICE_FLAG = "--iree-hal-target-device=cuda"

_HOPPER, _AMPERE, _PASCAL = 90, 80, 60
_MAJOR, _MINOR = 75, 76  # These CUdevice_attribute values ask for the compute capability.
# IREE's cuda runtime gains nothing from reusable command buffers, and we can read one-shot ones as a list of launches.
_ONE_SHOT = "--iree-hal-indirect-command-buffers=false", "--iree-hal-memoization=false"
_OTHER_REMEDY = "or use --target sm_80 to build for another machine"


@dataclass(frozen=True)
class CudaTarget(Target):
    chip: str
    architecture: str = "cuda"
    backend = "cuda"

    @property
    def name(self) -> str:
        return self.chip

    @property
    def rank(self) -> int:
        return self.capability

    @property
    def capability(self) -> int:
        return int(self.chip.removeprefix("sm_"))

    @property
    def is_hopper(self) -> bool:
        return self.capability == _HOPPER

    @property
    def shared_bytes(self) -> int:
        """Returns the most shared memory that a thread block may use on every chip that runs this target."""
        return (227 if self.is_hopper else 99 if self.capability == _AMPERE else 48) * 1024

    @property
    def compiler_flags(self) -> tuple[str, ...]:
        # IREE generates code for sm_80 at most. Our own kernels for Hopper go into the same program.
        return DEVICE_FLAG, f"--iree-cuda-target=sm_{min(self.capability, _AMPERE)}", *_ONE_SHOT

    def why_not_here(self, index: int | None = None) -> str | None:
        try:
            gpu = pick(gpus(), index)
        except NoDeviceError as error:
            return error.reason
        return None if self.rank <= gpu.target.rank else f"it is built for {self.name}, and the device is {gpu}"


def named(name: str) -> CudaTarget | None:
    found = re.fullmatch(r"sm_([6-9][0-9]|1[0-9]{2})a?", name)
    return _level(int(found[1])) if found else None


@functools.cache
def gpus() -> tuple[Gpu, ...]:
    count = ctypes.c_int()
    _call("cuInit", 0)
    _call("cuDeviceGetCount", ctypes.byref(count))
    if not count.value:
        raise NoDeviceError(f"The CUDA driver finds no device.\nCheck CUDA_VISIBLE_DEVICES, {_OTHER_REMEDY}.")
    return tuple(map(_describe, range(count.value)))


@contextlib.contextmanager
def current(index: int) -> Iterator[None]:
    """Makes the device's context current in this thread, because IREE allocates in its caller's context."""
    _call("cuCtxPushCurrent_v2", _context(index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def used_bytes(index: int) -> int:
    """Returns the device memory that all processes together are using."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    with current(index):
        _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return total.value - free.value


def is_usable(index: int) -> bool:
    """Returns whether the device still works. After a kernel faults, the driver fails every call in that process."""
    with current(index):
        return not driver().cuCtxSynchronize()


def driver_version() -> tuple[int, int]:
    """Returns the newest version of CUDA that the driver supports."""
    _call("cuDriverGetVersion", ctypes.byref(version := ctypes.c_int()))
    return version.value // 1000, version.value % 1000 // 10


@functools.cache
def _context(index: int) -> ctypes.c_void_p:
    """Returns the device's primary context, which torch and IREE use too."""
    gpu = str(pick(gpus(), index))
    if status := driver().cuDevicePrimaryCtxRetain(ctypes.byref(context := ctypes.c_void_p()), _handle(index)):
        name = name_of_error(status)
        raise device_error(name, gpu) or DeviceError(f"{gpu} cannot be opened ({name}).\nCheck nvidia-smi.")
    return context


def _level(capability: int) -> CudaTarget:
    """Returns the target for a compute capability. PTX runs on any later chip, unless it has Hopper's instructions."""
    level = _HOPPER if capability == _HOPPER else _AMPERE if capability >= _AMPERE else _PASCAL
    return CudaTarget(f"sm_{level}")


def _describe(index: int) -> Gpu:
    device, name, major, minor = _handle(index), ctypes.create_string_buffer(256), ctypes.c_int(), ctypes.c_int()
    _call("cuDeviceGetName", name, len(name), device)
    _call("cuDeviceGetAttribute", ctypes.byref(major), _MAJOR, device)
    _call("cuDeviceGetAttribute", ctypes.byref(minor), _MINOR, device)
    return Gpu(index, name.value.decode(errors="replace"), _level(10 * major.value + minor.value), str(index))


def _handle(index: int) -> ctypes.c_int:
    _call("cuDeviceGet", ctypes.byref(device := ctypes.c_int()), index)
    return device


def _call(function: str, *arguments: object) -> None:
    if status := getattr(driver(), function)(*arguments):
        error = name_of_error(status)
        raise NoDeviceError(f"The CUDA driver fails in {function}: {error}.\nCheck nvidia-smi, {_OTHER_REMEDY}.")


def name_of_error(status: int) -> str:
    driver().cuGetErrorName(status, ctypes.byref(name := ctypes.c_char_p()))
    return (name.value or b"an unknown error").decode(errors="replace")


@functools.cache
def driver() -> ctypes.CDLL:
    for name in ("libcuda.so.1", "libcuda.so"):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name)
    raise NoDeviceError(f"There is no CUDA driver (libcuda.so).\nInstall NVIDIA's, {_OTHER_REMEDY}.")
