"""Measures a device's peak arithmetic rate and memory bandwidth, with two kernels that do nothing else."""

from __future__ import annotations

import contextlib
import tempfile
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from runner.codegen import iree_compile
from runner.codegen.kernels.cpu.tiles import portion
from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.values import Offset
from runner.codegen.kernels.vulkan.shader import LANES, Shader
from runner.core.targets import backends
from runner.core.targets.target import Target
from runner.perf.dispatches import cupti, replay
from runner.perf.dispatches.results import Peaks
from runner.runtime.artifact import ENTRY_POINT, PROGRAM
from runner.runtime.devices import DeviceSettings

_TASKS_PER_THREAD = 64
_STREAMS = 4
_CALLS = 12
_BYTES = range(2**28, 2**30)
_TIMEOUT_S = 120


@dataclass(frozen=True)
class PeakKernelSizes:
    target: Target
    lanes: int
    accumulators: int
    tasks: int
    steps: int
    stream: int
    """A task reads several streams side by side, and each has this many floats."""

    @classmethod
    def of(cls, settings: DeviceSettings) -> PeakKernelSizes:
        if settings.index is None:
            target, tasks = iree_compile.resolve_target(None, ()), settings.threads * _TASKS_PER_THREAD
            # A stream has an odd number of cache lines, so that the streams fall in different cache sets.
            unit, stream = target.vector_unit, (_bytes_beyond_the_caches() // 64 // tasks // _STREAMS | 1) * 16
            return cls(target, unit.lanes, unit.tile[0] * unit.tile[1], tasks, 7500, stream)
        gpu = backends.find_gpu(settings.driver, settings.index)
        tasks, size = (2**10, 2**26) if gpu.is_emulated else (2**18, 2**29)
        return cls(gpu.target, LANES, 8, tasks, 2048, size // 4 // tasks // _STREAMS)

    @property
    def floats(self) -> int:
        return self.tasks * _STREAMS * self.stream

    @property
    def results(self) -> int:
        return self.tasks * self.lanes

    def offset(self, task: Offset, stream: int, position: Offset) -> Offset:
        """Returns a load's offset. A CPU core reads best along a stream, and a GPU's threads read adjacent vectors."""
        if self.target.backend == "cpu":
            return (task * _STREAMS + stream) * self.stream + position
        return (stream * self.stream + position) * self.tasks + task * self.lanes


def measure(settings: DeviceSettings, gemm_dtype: str) -> Peaks:
    """Returns the best of several runs, on the same threads as the model has."""
    if settings.driver == "cuda":
        return cupti.peaks(settings, gemm_dtype)
    sizes = PeakKernelSizes.of(settings)
    with tempfile.TemporaryDirectory() as name:
        iree_compile.compile_module(module(sizes), sizes.target.compiler_flags, Path(name, PROGRAM), _TIMEOUT_S)
        flags = (f"--module={PROGRAM}", f"--input={sizes.floats}xf32=0.5")
        calls = replay.Replay(flags, settings, Path(name)).record(_CALLS, warmup=1)
    best = {n: min(e.duration_ns for call in calls for e in call if e.name == n) for n in ("arithmetic", "reading")}
    flops = 2 * sizes.results * sizes.accumulators * sizes.steps
    return Peaks(flops / best["arithmetic"], 4 * sizes.floats / best["reading"])


def _arithmetic(k: Kernel, sizes: PeakKernelSizes) -> None:
    """Emits as many independent chains of multiply-adds as a GEMM tile has accumulators. No two tasks are alike."""
    source, result = k.bind(sizes.floats), k.bind(sizes.results)
    with _each_task(k, sizes) as task:
        factor, *chains = (source.load((task + n) * k.lanes) for n in range(sizes.accumulators + 1))
        with k.loop(0, sizes.steps, carry=chains):
            chains[:] = [k.fma(chain, factor, factor) for chain in chains]
        result.store(task * k.lanes, sum(chains[1:], chains[0]))


def _reading(k: Kernel, sizes: PeakKernelSizes) -> None:
    """Emits a sum of the source. It takes the other kernel's result, so that the two do not run at once."""
    source, earlier, result = k.bind(sizes.floats), k.bind(sizes.results), k.bind(sizes.results)
    with _each_task(k, sizes) as task:
        accumulators = [earlier.load(0)] * _STREAMS
        with k.loop(0, sizes.stream, k.lanes, carry=accumulators) as i:
            accumulators[:] = [total + source.load(sizes.offset(task, n, i)) for n, total in enumerate(accumulators)]
        result.store(task * k.lanes, sum(accumulators[1:], accumulators[0]))


def _each_task(k: Kernel, sizes: PeakKernelSizes) -> AbstractContextManager[Offset]:
    if isinstance(k, Shader):
        return contextlib.nullcontext(k.tasks(sizes.tasks)[0])
    return k.loop(*portion(k, sizes.tasks, sizes.tasks))


def module(sizes: PeakKernelSizes) -> str:
    executables = []
    for generate in (_arithmetic, _reading):
        generate(kernel := Kernel(sizes.lanes) if sizes.target.backend == "cpu" else Shader(is_aligned=True), sizes)
        executables.append(kernel.executable(generate.__name__.removeprefix("_")).text)
    large, small = f"tensor<{sizes.floats}xf32>", f"tensor<{sizes.results}xf32>"
    return f"""{"".join(executables)}
func.func @{ENTRY_POINT}(%source: {large}) -> {small} {{
  %0 = flow.dispatch @arithmetic::@arithmetic(%source) : ({large}) -> {small}
  %1 = flow.dispatch @reading::@reading(%source, %0) : ({large}, {small}) -> {small}
  return %1 : {small}
}}"""


def _bytes_beyond_the_caches() -> int:
    largest = 0
    for file in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        with contextlib.suppress(OSError, ValueError):
            largest = max(largest, int(file.read_text().strip().removesuffix("K")) * 1024)
    return min(max(8 * largest, _BYTES.start), _BYTES.stop)
