"""What a benchmark found, and the statistics behind it."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from runner.measure.timer import Rounds
from runner.results import Result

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

    @classmethod
    def of(cls, rounds: Rounds) -> Timing:
        samples = [seconds * 1e3 for seconds in itertools.chain(*rounds)]
        p10, median, p90 = np.percentile(samples, [10, 50, 90]).tolist()
        return cls(median, p10, p90, len(samples), tuple(samples))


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

    def __str__(self) -> str:
        if self.low is None or self.high is None:
            return f"{self.ratio:.2f}x (too few rounds to be sure)"
        interval = f"({self.low:.2f} to {self.high:.2f})"
        return f"no difference {interval}" if self.low <= 1 <= self.high else f"{self.ratio:.2f}x {interval}"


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

    def engine(self, name: str = OURS) -> Engine:
        return {engine.name: engine for engine in self.engines}[name]
