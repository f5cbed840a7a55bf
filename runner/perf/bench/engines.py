"""Defines what an engine is given and what it hands to the timer, and prepares tankrun's own engine."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from runner.core.interface.arrays import Array, Run, aligned, is_torch, to_torch
from runner.core.interface.dtypes import name_of
from runner.core.options.table import Options
from runner.core.targets import cuda
from runner.frontend.batches import for_calibration
from runner.frontend.mlir_program import MlirProgram
from runner.perf.bench import generation, memory, torch_gpu
from runner.runtime import devices, transfers
from runner.runtime.artifact import WEIGHTS
from runner.runtime.devices import DeviceSettings
from runner.runtime.loaded import LoadedModel
from runner.runtime.model import CompiledModel

if TYPE_CHECKING:
    from runner.frontend.program import Program

T = TypeVar("T")

_MEASURED_CALLS = 2


@dataclass(frozen=True)
class Workload:
    """Holds the model and the inputs that every engine runs."""

    model: LoadedModel
    original: Program | MlirProgram | None
    inputs: Sequence[Array]
    options: Options
    folder: Path
    """Engines may write files here. It is deleted when the benchmark ends."""

    @property
    def dtype(self) -> str:
        return self.model.description.dtype

    @property
    def float_dtype(self) -> str:
        """Returns the dtype for an engine that has no quantized arithmetic."""
        if self.dtype == "float8":
            return name_of(getattr(self.original, "dtype", np.dtype("float32")))
        return "float32" if self.dtype in ("int16", "int8", "int4") else self.dtype

    @property
    def calibration(self) -> list[list[Array]]:
        """Returns the batches that a peer calibrates its int8 ranges on, which are those that our own build uses."""
        return list(for_calibration(self.model.signature, self.inputs, self.options))

    @property
    def threads(self) -> int:
        return self.model.settings.threads


@dataclass(frozen=True)
class PreparedEngine:
    """Holds an engine that has been compiled and loaded, and is ready to be timed."""

    call: Callable[[], Any]
    outputs: Callable[[], list[Array]]
    weights_bytes: int | None = None
    mode: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext
    """The engine's calls must run inside this context. Entering it is not timed."""
    dtype: str | None = None
    """The engine sets this if it cannot run at the benchmark's precision."""
    is_on_cpu: bool = False
    """This is true if the engine runs on the CPU whatever the benchmark's device is."""
    device_bytes: Callable[[], int] | None = None
    """This returns how much GPU memory the engine holds."""
    run: Run | None = None
    """This runs the engine on other inputs of the same shapes."""
    stopwatch: generation.Stopwatch | None = None
    """An engine that generates notes its tokens here."""


class SetupMeter:
    """Measures an engine's compile time, load time and memory. The engine calls it around each of those stages."""

    def __init__(self) -> None:
        self.compile_s: float | None = None
        self.load_s: float | None = None
        self._baseline: int | None = None

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.compile_s = time.perf_counter() - start

    def load(self, loader: Callable[[], T]) -> T:
        """Loads twice and times the second load, since the first in a process pays for starting the library."""
        loader()
        self.count_memory()
        start, loaded = time.perf_counter(), loader()
        self.load_s = time.perf_counter() - start
        return loaded

    def count_memory(self, already_held: int = 0) -> None:
        """Counts any memory that the process gains from now on as the engine's."""
        self._baseline = (resident := memory.resident_after_gc()) and resident - already_held

    def peak_memory_mb(self, ready: PreparedEngine) -> float | None:
        memory.resident_after_gc()
        peak = memory.Peak()
        for _ in range(_MEASURED_CALLS):
            ready.call()
        highest = peak.bytes()
        return None if highest is None or self._baseline is None else max(0, highest - self._baseline) / 1e6


Prepare = Callable[[Workload, SetupMeter], PreparedEngine]


def ours(work: Workload, meter: SetupMeter) -> PreparedEngine:
    first, device_bytes = work.model, device_meter(work.model.settings)
    load = functools.partial(LoadedModel, first.artifact, work.options, first.cache, first.constructors)
    loaded = meter.load(lambda: load(is_verified=True))
    watch = generation.Stopwatch() if loaded.signature.functions else None
    call = generation.call_of(loaded, work.inputs, work.options, watch) if watch else public_call(loaded, work.inputs)
    outputs, weights_bytes = functools.partial(loaded.run, work.inputs), loaded.artifact.path(WEIGHTS).stat().st_size
    return PreparedEngine(call, outputs, weights_bytes, device_bytes=device_bytes, stopwatch=watch)


def device_meter(settings: DeviceSettings) -> Callable[[], int] | None:
    """Returns a function that gives the growth in GPU memory from now on. Only cuda's driver reports that."""
    if settings.driver != "cuda" or (index := settings.index) is None:
        return None
    transfers.for_device(settings.driver, index, devices.get(settings)).trim()
    before = cuda.used_bytes(index)
    return lambda: cuda.used_bytes(index) - before


def placed(inputs: Sequence[Array], settings: DeviceSettings) -> list[Any]:
    """Returns copies of the inputs that a call can use in place. They are on the GPU if torch can put them there."""
    arrays = [aligned(array.copy()) for array in inputs]
    return [to_torch(array).to(where) for array in arrays] if (where := torch_gpu.device_of(settings)) else arrays


def public_call(model: LoadedModel, inputs: Sequence[Array]) -> Callable[[], Any]:
    """Returns a call as a user makes it, with its checks and conversions, on tensors aligned as torch's are."""
    compiled = CompiledModel(model)

    def on_fresh_inputs() -> Any:
        """Copies the inputs first, since the model changes them and each call must start from the same values."""
        return _bound(model, compiled, inputs)()

    call = on_fresh_inputs if model.signature.updates else _bound(model, compiled, inputs)
    return torch_gpu.synchronized(call, torch_gpu.device_of(model.settings))


def _bound(model: LoadedModel, compiled: CompiledModel, inputs: Sequence[Array]) -> Callable[[], Any]:
    takes_torch, arrays = model.constructors is not None, placed(inputs, model.settings)
    leaves = (to_torch(array) if takes_torch and not is_torch(array) else array for array in arrays)
    return functools.partial(compiled, **{name: tree.build(leaves, {}) for name, tree in model.signature.arguments})
