"""Holds a profile's results."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from runner.perf.bench.machine import Machine
from runner.perf.bench.results import Timing
from tank.results import Result


@dataclass(frozen=True)
class Peaks:
    """Holds the device's measured limits, which form the roofline.

    `compute_gflop_per_s` is for float32, or on cuda for the dtype of the model's GEMMs. `bandwidth_gb_per_s` is for
    reading main memory, and is None if only arithmetic was asked for.
    """

    compute_gflop_per_s: float
    bandwidth_gb_per_s: float | None


@dataclass(frozen=True)
class Dispatch:
    """Describes one kernel, summed over its `calls` in one call of the model. What cannot be counted is None.

    rank, index: Its place by time, from 1, and the number that --dispatch_benchmarks selects it by.
    name, author, category: The kernel's name, who generated it, and its kind of op, such as "matmul".
    shapes, modules: Its operands and results, and the PyTorch modules that it came from.
    total_ms, mean_ms: The time of all its calls, and of one.
    share, cumulative_share: Its fraction of the model's call, alone and together with all slower kernels.
    flops, bytes: Its arithmetic, and the least memory traffic that it needs.
    compute_share, bandwidth_share: Its rates over the device's peaks. Cached data can put the second above 1.
    bound, roof_ms: The peak that limits it, and the time that its calls would take at that peak.
    """

    rank: int
    index: int | None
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
    bandwidth_share: float | None
    bound: Literal["compute", "memory"] | None
    roof_ms: float | None


@dataclass(frozen=True)
class Gain:
    """Gives the whole model's `speedup` if its `top` slowest dispatches reached the roofline."""

    top: int
    speedup: float


@dataclass(frozen=True)
class Slice:
    """Places one launch of a kernel on the timeline, which starts at the call's first dispatch."""

    name: str
    start_ms: float
    duration_ms: float


@dataclass(frozen=True)
class Breakdown:
    """Divides the time of a model's call among its dispatches, which are the launches of its kernels.

    call_ms: The median time of a call, measured in the caller's process with no profiler.
    dispatch_ms: The time in dispatches. Like every dispatch's time, it comes from a replay under a profiler.
    outside_ms: The rest of the call, spent on checks, submission, allocation, copies and waiting for workers.
    between_ms: The part of `outside_ms` that lies between the first dispatch and the last.
    accounted: `dispatch_ms` divided by `call_ms`.
    peaks, gains: The device's limits, and the speed-ups if the slowest dispatches reached them.
    dispatches: A row for each kernel, with the slowest first.
    timeline: The dispatches of the replayed call of median length.
    """

    call_ms: float
    dispatch_ms: float
    outside_ms: float
    between_ms: float
    accounted: float
    peaks: Peaks
    dispatches: tuple[Dispatch, ...]
    gains: tuple[Gain, ...]
    timeline: tuple[Slice, ...]
    method: Literal["replay"]


@dataclass(frozen=True)
class Profile(Breakdown, Result):
    """Holds the result of `runner.profile`, which says where the time of a model's call goes.

    `dispatches` has a row for each kernel, with the slowest first. `call_ms` is the median time of a call, of which
    `dispatch_ms` is in kernels. `Breakdown` describes these and the other inherited fields. `timing` has the times of
    all the unprofiled calls. The remaining fields say what ran and where, as in `Benchmark`.
    """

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
