"""Holds a benchmark's results, and computes their statistics."""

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
    """Holds the times of an engine's calls, in milliseconds.

    `samples_ms` has the time of each of the `iterations` calls, in order, and the other times are its percentiles.
    Engines take turns in rounds, and `round_sizes` says how many of the samples each round took.
    """

    median_ms: float
    p10_ms: float
    p90_ms: float
    iterations: int
    samples_ms: tuple[float, ...]
    p99_ms: float
    round_sizes: tuple[int, ...]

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
    """Says how many times faster tankrun is than another engine, so a `ratio` above 1 means that tankrun is faster.

    `low` and `high` bound its 95% confidence interval. They are None if there were too few rounds.
    """

    ratio: float
    low: float | None
    high: float | None

    @classmethod
    def of(cls, ours: Rounds, theirs: Rounds) -> Speedup:
        """Takes the median of the rounds' ratios. It resamples whole rounds, as a round's samples share its noise."""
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
        """Tells whether the interval includes 1, so that no difference was measured."""
        return self.low is not None and self.high is not None and self.low <= 1 <= self.high

    def __str__(self) -> str:
        if self.low is None or self.high is None:
            return f"{self.ratio:.2f}x (too few rounds to be sure)"
        interval = f"({self.low:.2f} to {self.high:.2f})"
        return f"no difference {interval}" if self.is_even else f"{self.ratio:.2f}x {interval}"


@dataclass(frozen=True)
class Engine:
    """Holds what a benchmark measured of one engine, such as `tankrun` or `eager`. An unmeasured field is None.

    timing: The times of its calls. A peer that could not run has none, and `failure` says why.
    speedup: How many times faster tankrun is than this engine.
    relative_error: Its error against the original model's outputs for the timed inputs.
    correct: Whether that error is within the bound that tankrun is held to.
    throughput_per_s: The batch size times the calls a second.
    compile_s, load_s: The seconds to compile and to load it. `compile_s` is None if nothing had to be compiled.
    weights_mb: The size of its weights.
    peak_memory_mb: The most resident memory that it held while it ran, including its weights.
    device_memory_mb: The memory that it held on a cuda device, including its weights.
    first_token_ms, tokens_per_s: In a generation, the time to the first new token, and the rate of the later ones.
    dtype, device: Its precision and its device, where those differ from the benchmark's.
    """

    name: str
    timing: Timing | None = None
    speedup: Speedup | None = None
    relative_error: float | None = None
    failure: str | None = None
    correct: bool | None = None
    throughput_per_s: float | None = None
    compile_s: float | None = None
    load_s: float | None = None
    weights_mb: float | None = None
    peak_memory_mb: float | None = None
    dtype: str | None = None
    device: str | None = None
    device_memory_mb: float | None = None
    first_token_ms: float | None = None
    tokens_per_s: float | None = None

    @property
    def label(self) -> str:
        differences = ", ".join(filter(None, (self.device, self.dtype)))
        return f"{self.name} ({differences})" if differences else self.name


@dataclass(frozen=True)
class AblationStep:
    """Measures the model with one more optimisation turned on. `gain` is its speed-up over the step before."""

    engine: Engine
    gain: Speedup | None


@dataclass(frozen=True)
class Benchmark(Result):
    """Holds the result of `runner.benchmark`, which times a compiled model beside other engines.

    engines: The measurements of each engine, with tankrun's first. `engine(name)` looks one up.
    model, signature, inputs, batch_size: What was run, and the dtypes and shapes of the timed inputs.
    dtype, dynamic, recipe: Its precision, whether it has dynamic sizes, and the recipe that it was built with.
    cache: Where the build came from, which is "hit" for the local tank, "remote", or "miss" for a new build.
    verified, reason: Whether it agrees with the original, and if not, why. None means that it was not compared.
    framework, parameters: The original's kind ("torch", "onnx" or "mlir") and its parameter count, if known.
    tags: The model's tags in the catalogue.
    device, processor, threads, machine, datetime: Where it ran, and when, in UTC.
    noise: How much the machine disturbed the timings.
    ablation: A step for each optimisation, if `ablate=True` was given.
    """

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
