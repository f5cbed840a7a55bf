"""What a benchmark found, and the statistics behind it."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from runner.perf.bench.machine import Machine, Noise
from runner.perf.bench.timer import Rounds
from tank.results import Result

OURS = "tankrun"

_RESAMPLES = 2000
_FEWEST_ROUNDS = 3


@dataclass(frozen=True)
class Timing:
    median_ms: float
    p10_ms: float
    p90_ms: float
    iterations: int
    samples_ms: tuple[float, ...]
    p99_ms: float
    round_sizes: tuple[int, ...]
    """How many of the samples, in order, each round took."""

    @classmethod
    def of(cls, rounds: Rounds) -> Timing:
        samples = [seconds * 1e3 for seconds in itertools.chain(*rounds)]
        p10, median, p90, p99 = np.percentile(samples, [10, 50, 90, 99]).tolist()
        return cls(median, p10, p90, len(samples), tuple(samples), p99, tuple(map(len, rounds)))

    @property
    def round_medians_ms(self) -> list[float]:
        return [float(np.median(own)) for own in np.split(self.samples_ms, np.cumsum(self.round_sizes)[:-1])]


@dataclass(frozen=True)
class Speedup:
    """How many times faster we are than a peer, with its 95% interval unless there were too few rounds."""

    ratio: float
    low: float | None
    high: float | None

    @classmethod
    def of(cls, ours: Rounds, theirs: Rounds) -> Speedup:
        """The median of each round's ratio. Rounds are what is resampled, because a round's samples share its noise."""
        ratios = np.array([np.median(b) / np.median(a) for a, b in zip(ours, theirs, strict=True)])
        if len(ratios) < _FEWEST_ROUNDS:
            return cls(float(np.median(ratios)), None, None)
        resampled = np.median(np.random.default_rng(0).choice(ratios, (_RESAMPLES, len(ratios))), axis=1)
        return cls(float(np.median(ratios)), *np.percentile(resampled, [2.5, 97.5]).tolist())

    @classmethod
    def between(cls, ours: Timing, theirs: Timing) -> Speedup:
        return cls.of([[ms] for ms in ours.round_medians_ms], [[ms] for ms in theirs.round_medians_ms])

    @property
    def is_even(self) -> bool:
        return self.low is not None and self.high is not None and self.low <= 1 <= self.high

    def __str__(self) -> str:
        if self.low is None or self.high is None:
            return f"{self.ratio:.2f}x (too few rounds to be sure)"
        interval = f"({self.low:.2f} to {self.high:.2f})"
        return f"no difference {interval}" if self.is_even else f"{self.ratio:.2f}x {interval}"


@dataclass(frozen=True)
class Engine:
    name: str
    timing: Timing | None = None
    speedup: Speedup | None = None
    """Ours over this engine."""
    relative_error: float | None = None
    """Against the original's outputs for the timed inputs."""
    failure: str | None = None
    """Why a peer has no timing."""
    correct: bool | None = None
    """Whether that error is within the bound that ours is held to."""
    throughput_per_s: float | None = None
    """Of the items in a batch."""
    compile_s: float | None = None
    """None where nothing had to be compiled."""
    load_s: float | None = None
    weights_mb: float | None = None
    peak_memory_mb: float | None = None
    """The most resident memory that it held while it ran, with its weights."""
    dtype: str | None = None
    """Its precision, where that is not the benchmark's."""
    device: str | None = None
    """The same for its device."""
    device_memory_mb: float | None = None
    """Of a cuda device, with its weights."""

    @property
    def label(self) -> str:
        differences = ", ".join(filter(None, (self.device, self.dtype)))
        return f"{self.name} ({differences})" if differences else self.name


@dataclass(frozen=True)
class AblationStep:
    """One optimisation turned on, with all of those before it."""

    engine: Engine
    gain: Speedup | None
    """Over the step before."""


@dataclass(frozen=True)
class Benchmark(Result):
    model: str
    signature: str
    dtype: str
    recipe: str
    cache: str
    verified: bool | None
    reason: str | None
    processor: str
    threads: int
    engines: tuple[Engine, ...]
    """Ours first."""
    device: str
    inputs: tuple[str, ...]
    batch_size: int
    dynamic: bool
    framework: str | None
    parameters: int | None
    tags: tuple[str, ...]
    datetime: str
    machine: Machine
    noise: Noise
    ablation: tuple[AblationStep, ...]

    def engine(self, name: str = OURS) -> Engine:
        return {engine.name: engine for engine in self.engines}[name]
