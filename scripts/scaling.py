"""How near the CPU kernels come to the processor's limits, and how they scale with threads, batch and length.

    .venv/bin/python scripts/scaling.py [limits] [threads] [batches] [lengths]

The two sides of each ratio are interleaved. Exits 1 if a figure misses its target.
"""

from __future__ import annotations

import functools
import sys
import tempfile
from collections.abc import Callable, Iterator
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
    is_most: bool = False

    @property
    def is_met(self) -> bool:
        return self.value <= self.target if self.is_most else self.value >= self.target


def speedup(ours: Call, theirs: Call) -> float:
    rounds = timer.time_interleaved({"ours": ours, "theirs": theirs}, timer.TimingPlan(3, 100, budget_s=12))
    return Speedup.of(rounds["ours"], rounds["theirs"]).ratio


def call_of(model: Any, args: Any = (), **options: Any) -> Call:
    compiled = runner.compile(model, args, **options)
    return engines.public_call(unwrap(compiled), unwrap(compiled).artifact.example())


def bare(load: peaks.Load, **options: Any) -> Call:
    """The kernels that the profiler measures its peaks with."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "peak.mlir")).write_text(peaks.module(load))
        source = aligned(np.full(load.floats, 0.5, np.float32))
        model = runner.compile(path, (source,), device="cpu-task", cache_dir=folder, **options)
        return functools.partial(model, source)


def limits() -> Iterator[Figure]:
    load = peaks.Load.of(DeviceSettings.choose(Options(), UNKNOWN_WORK))
    for rows, columns, depth in ((2048, 2048, 2048), (1024, 3072, 768), (1024, 768, 3072)):
        product = call_of(nn.Linear(depth, columns, bias=False), torch.randn(rows, depth))
        same_work = replace(load, stream=64, steps=rows * columns * depth // (load.results * load.accumulators))
        yield Figure(f"{rows}x{columns}x{depth}, of the multiply-adds' peak", speedup(product, bare(same_work)), 0.9)
    reading = bare(replace(load, steps=2))
    for side in (1024, 4096):
        layers = nn.Sequential(*(nn.Linear(side, side) for _ in range(load.floats // side**2)))
        share = speedup(call_of(layers, torch.randn(1, side)), reading) * len(layers) * side**2 / load.floats
        yield Figure(f"{len(layers)} of 1x{side}x{side}, of the memory's bandwidth", share, 0.85)


def threads() -> Iterator[Figure]:
    load = replace(peaks.Load.of(DeviceSettings.choose(Options(), UNKNOWN_WORK)), stream=64, steps=50_000)
    yield Figure("bare multiply-adds, two threads over one", speedup(bare(load, threads=2), bare(load, threads=1)), 1.8)
    for name in _MODELS:
        yield Figure(f"{name}, two threads over one", speedup(call_of(name, threads=2), call_of(name, threads=1)), 1.8)


def batches() -> Iterator[Figure]:
    for name in _MODELS:
        growth = speedup(call_of(name), call_of(name, batch_size=10))
        yield Figure(f"{name}, time at batch 10 over batch 1", growth, 10, is_most=True)


def lengths() -> Iterator[Figure]:
    def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return nn.functional.scaled_dot_product_attention(q, k, v)

    def megabytes(length: int) -> float:
        example, inputs = (tuple(torch.randn(3, 1, 4, size, 64)) for size in (32, length))
        # Without the caching allocator, which would serve the call from what earlier ones left.
        model = runner.compile(attention, example, dynamic_shapes=[{2: "length"}] * 3, device_allocator=[])
        before, peak = memory.settled(), memory.Peak()
        held = model(*inputs)
        assert before and held.shape[2] == length
        return ((peak.bytes() or 0) - before) / 1e6

    short, long = megabytes(4096), megabytes(16384)
    yield Figure(f"attention's memory at 16,384 tokens over 4,096 ({long:.1f} MB)", long / short, 4.4, is_most=True)


def main() -> int:
    parts, is_met = {part.__name__: part for part in (limits, threads, batches, lengths)}, True
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"There is no part {unknown.pop()!r}.\n{__doc__}")
    print(cpu.host_name())
    for figure in (figure for name in sys.argv[1:] or parts for figure in parts[name]()):
        print(
            f"{figure.name}: {figure.value:.2f} (target {figure.target}){'  MISSED' * (not figure.is_met)}", flush=True
        )
        is_met &= figure.is_met
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
