"""Lays out the charts of the HTML report, in the units of their SVG."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from runner.perf.bench.tradeoff import Candidate, Tradeoff
from runner.perf.dispatches.events import lanes
from runner.perf.dispatches.results import Breakdown, Dispatch, Slice

WIDTH, LEFT, RIGHT = 960, 64, 940
TOP, BOTTOM = 12, 320
LANE = 30

_SMALLEST_RADIUS, _WHOLE_RADIUS = 3, 30
_MOST_TICKS = 10


@dataclass(frozen=True)
class Tick:
    position: float
    label: str


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    radius: float
    row: Dispatch


@dataclass(frozen=True)
class Roofline:
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    roof: list[tuple[float, float]]
    dots: list[Dot]
    """The largest dot comes first, so that it hides no other."""


@dataclass(frozen=True)
class Block:
    x: float
    y: float
    width: float
    run: Slice
    row: Dispatch


@dataclass(frozen=True)
class Timeline:
    x_ticks: list[Tick]
    blocks: list[Block]
    bottom: float


@dataclass(frozen=True)
class SpeedAndError:
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    limit: float
    """The line of the error limit is at this x."""
    dots: list[tuple[float, float, Candidate]]


@dataclass(frozen=True)
class _LogAxis:
    """Maps values to positions on a logarithmic axis from 10**low to 10**high."""

    low: int
    high: int
    start: float
    end: float

    @classmethod
    def around(cls, values: Sequence[float], start: float, end: float) -> _LogAxis:
        return cls(math.floor(math.log10(min(values) / 1.2)), math.ceil(math.log10(max(values) * 1.2)), start, end)

    def __call__(self, value: float) -> float:
        return self.start + (self.end - self.start) * (math.log10(value) - self.low) / (self.high - self.low)

    def ticks(self) -> list[Tick]:
        return [Tick(self(10.0**n), f"{10.0**n:,.{max(0, -n)}f}") for n in range(self.low, self.high + 1)]


def roofline(result: Breakdown) -> Roofline | None:
    """Lays out the roofline chart. A dispatch with no arithmetic is left out, since the axes are logarithmic."""
    compute, bandwidth = result.peaks.compute_gflop_per_s, result.peaks.bandwidth_gb_per_s
    points = [
        (row.flops / row.bytes, row.flops / row.total_ms / 1e6, row)
        for row in result.dispatches
        if row.flops and row.bytes and row.total_ms
    ]
    if not points or not bandwidth:
        return None
    ridge = compute / bandwidth
    x = _LogAxis.around([ridge, *(intensity for intensity, _, _ in points)], LEFT, RIGHT)
    y = _LogAxis.around([compute, *(rate for _, rate, _ in points)], BOTTOM, TOP)
    foot = max(10.0**x.low, 10.0**y.low / bandwidth)
    roof = [(x(foot), y(foot * bandwidth)), (x(ridge), y(compute)), (RIGHT, y(compute))]
    dots = [
        Dot(x(intensity), y(rate), max(_SMALLEST_RADIUS, _WHOLE_RADIUS * math.sqrt(row.share)), row)
        for intensity, rate, row in points
    ]
    return Roofline(x.ticks(), y.ticks(), roof, dots)


def timeline(result: Breakdown) -> Timeline | None:
    intervals = [(run.start_ms, run.start_ms + run.duration_ms) for run in result.timeline]
    if not (length := max((end for _, end in intervals), default=0)):
        return None
    scale, rows = (RIGHT - LEFT) / length, {row.name: row for row in result.dispatches}
    blocks = [
        Block(LEFT + run.start_ms * scale, TOP + lane * LANE, run.duration_ms * scale, run, rows[run.name])
        for run, lane in zip(result.timeline, lanes(intervals), strict=True)
    ]
    return Timeline(_linear_ticks(length, LEFT, RIGHT), blocks, max(block.y for block in blocks) + LANE)


def speed_and_error(result: Tradeoff) -> SpeedAndError:
    """Lays out each candidate's speed-up against its error. Both axes start at zero."""
    error = 1.1 * max(result.max_error, *(own.error for own in result.candidates))
    speedup = 1.1 * max(own.speedup for own in result.candidates)
    x, y = (RIGHT - LEFT) / error, (TOP - BOTTOM) / speedup
    dots = [(LEFT + own.error * x, BOTTOM + own.speedup * y, own) for own in result.candidates]
    ticks = _linear_ticks(error, LEFT, RIGHT), _linear_ticks(speedup, BOTTOM, TOP)
    return SpeedAndError(*ticks, LEFT + result.max_error * x, dots)


def _linear_ticks(length: float, start: float, end: float) -> list[Tick]:
    """Returns ticks at round numbers, for an axis that goes from 0 at `start` to `length` at `end`."""
    unit = 10.0 ** math.floor(math.log10(length / _MOST_TICKS))
    step = next(unit * factor for factor in (1, 2, 5, 10) if length / (unit * factor) <= _MOST_TICKS)
    return [Tick(start + n * step * (end - start) / length, f"{n * step:g}") for n in range(int(length / step) + 1)]
