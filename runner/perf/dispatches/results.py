"""What a profile found."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from runner.perf.bench.machine import Machine
from runner.perf.bench.results import Timing
from tank.results import Result


@dataclass(frozen=True)
class Peaks:
    compute_gflop_per_s: float
    """In float32, or on cuda at the precision of the model's products."""
    bandwidth_gb_per_s: float | None
    """Of reading from main memory. None where only arithmetic was asked for."""


@dataclass(frozen=True)
class Dispatch:
    """One kernel, with all of its calls in one call of the model. A count is None where it cannot be made."""

    rank: int
    index: int | None
    """As --dispatch_benchmarks selects it."""
    name: str
    author: Literal["tankrun", "iree"]
    category: str
    shapes: tuple[str, ...]
    modules: tuple[str, ...]
    calls: int
    total_ms: float
    mean_ms: float
    share: float
    cumulative_share: float
    flops: int | None
    bytes: int | None
    compute_share: float | None
    """Of the device's peak."""
    bandwidth_share: float | None
    """Above 1 if its data was in a cache."""
    bound: Literal["compute", "memory"] | None
    roof_ms: float | None
    """What its calls would take at the peak that bounds it."""


@dataclass(frozen=True)
class Gain:
    """The whole model's speed-up if its slowest dispatches reached the roof."""

    top: int
    speedup: float


@dataclass(frozen=True)
class Slice:
    name: str
    start_ms: float
    duration_ms: float


@dataclass(frozen=True)
class Breakdown:
    call_ms: float
    """The model's call, as measured in the caller's process with no profiler."""
    dispatch_ms: float
    """From a replay of that call, as are the dispatches' times."""
    outside_ms: float
    """The rest of the call: checks, submission, allocation, copies and waiting for workers."""
    between_ms: float
    """The part of that rest that lies between the first dispatch and the last."""
    accounted: float
    """`dispatch_ms` over `call_ms`."""
    peaks: Peaks
    dispatches: tuple[Dispatch, ...]
    """Slowest first."""
    gains: tuple[Gain, ...]
    timeline: tuple[Slice, ...]
    """The dispatches of the replayed call of median length."""
    method: Literal["replay"]


@dataclass(frozen=True)
class Profile(Breakdown, Result):
    model: str
    inputs: tuple[str, ...]
    batch_size: int
    dtype: str
    recipe: str
    cache: str
    verified: bool | None
    reason: str | None
    device: str
    threads: int
    machine: Machine
    timing: Timing
