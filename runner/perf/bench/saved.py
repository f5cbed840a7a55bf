"""Reads the results that `tankrun bench --json` wrote."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass
from pathlib import Path

import msgspec

from runner.core.interface import textfiles
from runner.errors import UsageError
from runner.perf.bench.results import Benchmark
from tank.results import SCHEMA_VERSION

MAX_BYTES = 2**29


@dataclass(frozen=True)
class SavedFailure:
    model: str | None
    error: str


@dataclass(frozen=True)
class SavedRun:
    benchmarks: tuple[Benchmark, ...]
    failures: tuple[SavedFailure, ...] = ()


def read(path: Path) -> SavedRun:
    text = textfiles.read(path, "results file", MAX_BYTES)
    try:
        if "ms/iter" in text.partition("\n")[0] and not text.lstrip().startswith("{"):
            raise ValueError("it is a CSV table, which lacks the samples that tell a slowdown from noise")
        document = textfiles.parse_json(text)
        if not isinstance(document, dict) or not isinstance(version := document.get("schema_version"), int):
            raise ValueError("it has no schema_version")
        if version > SCHEMA_VERSION:
            raise UsageError(f"{path} has schema {version}, and this tankrun reads {SCHEMA_VERSION}.\nUpgrade tankrun.")
        if "error" in document:
            return SavedRun((), (SavedFailure(None, str(document["error"])),))
        if "benchmarks" not in document and "engines" not in document:
            raise ValueError("it is another command's result")
        run = msgspec.convert(document if "benchmarks" in document else {"benchmarks": [document]}, SavedRun)
        for benchmark in run.benchmarks:
            _check(benchmark)
    except ValueError as error:
        raise UsageError(
            f"{path} is not a benchmark's result: {error}.\nWrite one with: tankrun bench MODEL --json FILE"
        ) from error
    return run


def _check(benchmark: Benchmark) -> None:
    rounds = set()
    for name, timing in ((engine.name, engine.timing) for engine in benchmark.engines if engine.timing):
        samples, sizes = timing.samples_ms, timing.round_sizes
        if min(sizes, default=0) < 1 or sum(sizes) != len(samples) or not all(0 < ms < math.inf for ms in samples):
            raise ValueError(f"the samples of {name} are not the positive times of its rounds")
        if not math.isclose(statistics.median(samples), timing.median_ms, rel_tol=0.01):
            raise ValueError(f"the median_ms of {name} is not that of its samples_ms")
        rounds.add(len(sizes))
    if len(rounds) > 1:
        raise ValueError("its engines were not timed in the same rounds")
