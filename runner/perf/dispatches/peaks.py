"""What this device can do at best, measured with two kernels that do nothing else."""

from __future__ import annotations

import contextlib
import tempfile
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from runner.codegen import iree_compile
from runner.codegen.kernels.cpu.tiles import portion
from runner.codegen.kernels.emitter import Kernel, Offset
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
class Load:
    target: Target
    lanes: int
    accumulators: int
    tasks: int
    steps: int
    stream: int
    """The floats in each of the runs that a task reads side by side."""

    @classmethod
    def of(cls, settings: DeviceSettings) -> Load:
        if settings.index is None:
            target, tasks = iree_compile.resolve_target(None, ()), settings.threads * _TASKS_PER_THREAD
            # An odd number of cache lines, so that the streams fall in different sets.
            unit, stream = target.vector_unit, (_bytes_past_the_caches() // 64 // tasks // _STREAMS | 1) * 16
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

    def place(self, task: Offset, stream: int, position: Offset) -> Offset:
        """A core reads best along a run, and a GPU where its neighbouring threads read neighbouring vectors."""
        if self.target.backend == "cpu":
            return (task * _STREAMS + stream) * self.stream + position
        return (stream * self.stream + position) * self.tasks + task * self.lanes


def measure(settings: DeviceSettings, gemm_dtype: str) -> Peaks:
    """The best of several runs, on the workers that the model has."""
    if settings.driver == "cuda":
        return cupti.peaks(settings, gemm_dtype)
    load = Load.of(settings)
    with tempfile.TemporaryDirectory() as name:
        iree_compile.compile_module(module(load), load.target.compiler_flags, Path(name, PROGRAM), _TIMEOUT_S)
        flags = (f"--module={PROGRAM}", f"--input={load.floats}xf32=0.5")
        calls = replay.Replay(flags, settings, Path(name)).record(_CALLS, warmup=1)
    best = {n: min(e.duration_ns for call in calls for e in call if e.name == n) for n in ("arithmetic", "reading")}
    flops = 2 * load.results * load.accumulators * load.steps
    return Peaks(flops / best["arithmetic"], 4 * load.floats / best["reading"])


def _arithmetic(k: Kernel, load: Load) -> None:
    """As many independent chains of multiply-adds as a matrix product's tile has. No two tasks have the same."""
    source, result = k.bind(load.floats), k.bind(load.results)
    with _each_task(k, load) as task:
        factor, *chains = (source.load((task + n) * k.lanes) for n in range(load.accumulators + 1))
        with k.loop(0, load.steps, carry=chains):
            chains[:] = [k.fma(chain, factor, factor) for chain in chains]
        result.store(task * k.lanes, sum(chains[1:], chains[0]))


def _reading(k: Kernel, load: Load) -> None:
    """It takes the other kernel's result, so that the two do not run at once."""
    source, earlier, result = k.bind(load.floats), k.bind(load.results), k.bind(load.results)
    with _each_task(k, load) as task:
        sums = [earlier.load(0)] * _STREAMS
        with k.loop(0, load.stream, k.lanes, carry=sums) as i:
            sums[:] = [total + source.load(load.place(task, n, i)) for n, total in enumerate(sums)]
        result.store(task * k.lanes, sum(sums[1:], sums[0]))


def _each_task(k: Kernel, load: Load) -> AbstractContextManager[Offset]:
    if isinstance(k, Shader):
        return contextlib.nullcontext(k.tasks(load.tasks)[0])
    return k.loop(*portion(k, load.tasks, load.tasks))


def module(load: Load) -> str:
    executables = []
    for generate in (_arithmetic, _reading):
        generate(kernel := Kernel(load.lanes) if load.target.backend == "cpu" else Shader(is_aligned=True), load)
        executables.append(kernel.executable(generate.__name__.removeprefix("_")).text)
    large, small = f"tensor<{load.floats}xf32>", f"tensor<{load.results}xf32>"
    return f"""{"".join(executables)}
func.func @{ENTRY_POINT}(%source: {large}) -> {small} {{
  %0 = flow.dispatch @arithmetic::@arithmetic(%source) : ({large}) -> {small}
  %1 = flow.dispatch @reading::@reading(%source, %0) : ({large}, {small}) -> {small}
  return %1 : {small}
}}"""


def _bytes_past_the_caches() -> int:
    largest = 0
    for file in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        with contextlib.suppress(OSError, ValueError):
            largest = max(largest, int(file.read_text().strip().removesuffix("K")) * 1024)
    return min(max(8 * largest, _BYTES.start), _BYTES.stop)
