"""Measures the CPU kernels against the processor's peaks, and how they scale with threads, batch and length.

    .venv/bin/python scripts/scaling.py [limits] [threads] [batches] [lengths]

The two sides of each ratio are interleaved. Exits 1 if a figure misses its target.
"""

from __future__ import annotations

import functools
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import runner
from runner.core.interface.arrays import aligned
from runner.core.options.table import Options
from runner.core.targets import cpu
from runner.perf.bench import engines, memory, timer
from runner.perf.bench.results import Speedup
from runner.perf.dispatches import peaks
from runner.runtime.devices import UNKNOWN_WORK, DeviceSettings
from runner.runtime.model import unwrap

_MODELS = ("MiniLM-L6", "resnet-50")

Call = Callable[[], Any]


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    target: float
    is_ceiling: bool = False

    @property
    def is_met(self) -> bool:
        return self.value <= self.target if self.is_ceiling else self.value >= self.target

    def __str__(self) -> str:
        return f"{self.name}: {self.value:.2f} (target {self.target})"


def speedup(ours: Call, theirs: Call) -> float:
    rounds = timer.time_interleaved({"ours": ours, "theirs": theirs}, timer.TimingPlan(3, 100, budget_s=12))
    return Speedup.of(rounds["ours"], rounds["theirs"]).ratio


def call_of(model: Any, args: Any = (), **options: Any) -> Call:
    loaded = unwrap(runner.compile(model, args, **options))
    return engines.public_call(loaded, loaded.artifact.example())


def peak_kernels(sizes: peaks.PeakKernelSizes, **options: Any) -> Call:
    """Returns a call of the kernels that the profiler measures its peaks with."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "peak.mlir")).write_text(peaks.module(sizes))
        source = aligned(np.full(sizes.floats, 0.5, np.float32))
        model = runner.compile(path, (source,), device="cpu-task", cache_dir=folder, **options)
        return functools.partial(model, source)


def limits() -> Iterator[Figure]:
    sizes = peaks.PeakKernelSizes.of(DeviceSettings.choose(Options(), UNKNOWN_WORK))
    for m, n, k in ((2048, 2048, 2048), (1024, 3072, 768), (1024, 768, 3072)):
        gemm = call_of(nn.Linear(k, n, bias=False), torch.randn(m, k))
        same_work = replace(sizes, stream=64, steps=m * n * k // (sizes.results * sizes.accumulators))
        yield Figure(f"{m}x{n}x{k}, of the multiply-adds' peak", speedup(gemm, peak_kernels(same_work)), 0.9)
    reading = peak_kernels(replace(sizes, steps=2))
    for side in (1024, 4096):
        layers = nn.Sequential(*(nn.Linear(side, side) for _ in range(sizes.floats // side**2)))
        share = speedup(call_of(layers, torch.randn(1, side)), reading) * len(layers) * side**2 / sizes.floats
        yield Figure(f"{len(layers)} of 1x{side}x{side}, of the memory's bandwidth", share, 0.85)


def threads() -> Iterator[Figure]:
    sizes = replace(peaks.PeakKernelSizes.of(DeviceSettings.choose(Options(), UNKNOWN_WORK)), stream=64, steps=50_000)
    two, one = (peak_kernels(sizes, threads=count) for count in (2, 1))
    yield Figure("bare multiply-adds, two threads over one", speedup(two, one), 1.8)
    for name in _MODELS:
        yield Figure(f"{name}, two threads over one", speedup(call_of(name, threads=2), call_of(name, threads=1)), 1.8)


def batches() -> Iterator[Figure]:
    for name in _MODELS:
        growth = speedup(call_of(name), call_of(name, batch_size=10))
        yield Figure(f"{name}, time at batch 10 over batch 1", growth, 10, is_ceiling=True)


def attention_megabytes(length: int) -> float:
    def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return nn.functional.scaled_dot_product_attention(q, k, v)

    example, inputs = (tuple(torch.randn(3, 1, 4, size, 64)) for size in (32, length))
    # The caching allocator is off, since it would serve the call from what earlier calls left.
    model = runner.compile(attention, example, dynamic_shapes=[{2: "length"}] * 3, device_allocator=[])
    before, peak = memory.resident_after_gc(), memory.Peak()
    held = model(*inputs)
    assert before and held.shape[2] == length
    return ((peak.bytes() or 0) - before) / 1e6


def lengths() -> Iterator[Figure]:
    """Measures each length in a new process, which has no freed memory to reuse. The first call only builds."""
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        _, short, long = pool.map(attention_megabytes, (32, 4096, 16384))
    yield Figure(f"attention's memory at 16,384 tokens over 4,096 ({long:.1f} MB)", long / short, 4.4, is_ceiling=True)


def main() -> int:
    parts, is_met = {part.__name__: part for part in (limits, threads, batches, lengths)}, True
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"There is no part {unknown.pop()!r}.\n{__doc__}")
    print(cpu.host_name())
    for figure in (figure for name in sys.argv[1:] or parts for figure in parts[name]()):
        print(figure if figure.is_met else f"{figure}  MISSED", flush=True)
        is_met &= figure.is_met
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
