"""Defines the results of `generate`."""

from __future__ import annotations

from dataclasses import dataclass

from runner.perf.bench.results import Benchmark, Speedup
from tank.results import Result


@dataclass(frozen=True)
class StageTime:
    name: str
    dtype: str
    calls: int
    total_ms: float
    build_s: float
    """Tracing the stage and finding or making its build took this long. It is not part of `total_ms`."""
    cache: str | None
    """This and `verified` are None if the stage was not compiled ahead of time."""
    verified: bool | None
    ablation: Benchmark | None


@dataclass(frozen=True)
class AgainstEager:
    device: str
    median_ms: float
    eager_median_ms: float
    speedup: Speedup
    psnr_db: float | None
    """This is None if the two images are equal."""


@dataclass(frozen=True)
class Generation(Result):
    model: str
    pipeline: str
    device: str
    compile_export_mode: str
    output_file: str
    width: int
    height: int
    total_ms: float
    """The whole call took this long, not counting its builds."""
    stages: tuple[StageTime, ...]
    against: AgainstEager | None
    verified: bool | None
    reason: str | None
    cache: str | None
