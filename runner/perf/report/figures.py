"""Formats measurements, so that they read the same in the terminal and in the HTML report."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence

from runner.perf.bench.machine import Machine
from runner.perf.bench.results import AblationStep, Benchmark, Engine
from runner.perf.dispatches.results import Breakdown, Profile

Cells = tuple[str, ...]

# fmt: off
ENGINE_COLUMNS = (
    "engine", "median ms", "10% to 90%", "99%", "calls", "items/s", "error", "compile s", "load s", "memory MB",
    "tankrun's speed-up",
)
# fmt: on
STEP_COLUMNS = ("optimisation", "median ms", "error", "memory MB", "gain over the step before")


def number(value: float | None, unit: float = 1) -> str:
    """Formats a value to three significant digits or the nearest integer, and never with an exponent."""
    if value is None:
        return ""
    value /= unit
    decimals = max(0, 2 - int(f"{value:.2e}".partition("e")[2])) if value else 0
    return f"{value:,.{min(decimals, 4)}f}"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def facts(result: Benchmark | Profile) -> list[tuple[str, str]]:
    threads = f"{result.threads} thread{'s' * (result.threads > 1)}"
    return [
        ("inputs", ", ".join(result.inputs)),
        ("machine", f"{result.machine.gpu or result.machine.processor}, {result.device}, {threads}, {result.dtype}"),
        ("recipe", f"{result.recipe} (cache {result.cache})"),
    ]


def versions(machine: Machine) -> str:
    return ", ".join(f"{name} {version}" for name, version in machine.versions.items())


def engine_rows(result: Benchmark) -> list[tuple[Engine, Cells]]:
    return [(engine, _of_engine(engine)) for engine in result.engines]


def step_rows(result: Benchmark) -> list[tuple[Engine, Cells]]:
    return [(step.engine, _of_step(step)) for step in result.ablation]


def totals(result: Breakdown) -> list[tuple[str, str]]:
    peaks = result.peaks
    bandwidth = f", and {number(peaks.bandwidth_gb_per_s)} GB/s from memory" if peaks.bandwidth_gb_per_s else ""
    gains = ", ".join(f"{gain.speedup:.2f}x with the top {gain.top}" for gain in result.gains)
    outside = f"{number(result.outside_ms)} ms, of which {number(result.between_ms)} between them"
    return [
        ("a call", f"{number(result.call_ms)} ms"),
        ("in dispatches", f"{number(result.dispatch_ms)} ms in a replay, which is {result.accounted:.0%} of that"),
        ("outside them", outside),
        ("measured peaks", f"{number(peaks.compute_gflop_per_s)} GFLOP/s{bandwidth}"),
        *([("gain at the roof", gains)] if gains else []),
    ]


def categories(result: Breakdown) -> list[tuple[str, float]]:
    """Returns each category's share of the call, with the largest first."""
    shares = collections.defaultdict[str, float](float)
    for row in result.dispatches:
        shares[row.category] += row.share
    return sorted(shares.items(), key=lambda item: -item[1])


def shapes(calls: Sequence[str]) -> str:
    """Returns the shapes of the first call's first operand and first result. The dtype is left out if it is float32."""
    if not calls:
        return ""
    inputs, _, outputs = calls[0].replace("xf32", "").rpartition("->")
    return f"{inputs.partition(',')[0].strip()} -> {outputs.partition(',')[0].strip()}".strip()


def short_name(name: str) -> str:
    """Strips IREE's summary of a dispatch from its name, since the other columns say the same."""
    return re.sub(r"(_dispatch_\d+)_.*", r"\1", name)


def modules(paths: Sequence[str], most: int) -> str:
    """Lists module paths. Those that differ only in numbers are merged, with a star for each number that varies."""
    groups: dict[tuple[str, ...], list[list[str]]] = {}
    for parts in (re.split(r"([0-9]+)", path) for path in paths):
        groups.setdefault(tuple(parts[::2]), []).append(parts)
    patterns = [
        "".join(same[0] if len({*same}) == 1 else "*" for same in zip(*group, strict=True)) for group in groups.values()
    ]
    return ", ".join(patterns[:most]) + (f" and {len(patterns) - most} more" if len(patterns) > most else "")


def _of_engine(engine: Engine) -> Cells:
    if (timing := engine.timing) is None:
        return engine.name, f"failed: {engine.failure}"
    return (
        engine.label,
        number(timing.median_ms),
        f"{number(timing.p10_ms)} to {number(timing.p90_ms)}",
        number(timing.p99_ms),
        str(timing.iterations),
        number(engine.throughput_per_s),
        _error(engine),
        number(engine.compile_s),
        number(engine.load_s),
        _memory(engine),
        str(engine.speedup or ""),
    )


def _of_step(step: AblationStep) -> Cells:
    engine = step.engine
    name = engine.name if engine.name == "none" else f"+ {engine.name}"
    if engine.timing is None:
        return name, f"failed: {engine.failure}"
    return name, number(engine.timing.median_ms), _error(engine), _memory(engine), str(step.gain or "")


def _memory(engine: Engine) -> str:
    on_gpu = "" if engine.device_memory_mb is None else f" + {number(engine.device_memory_mb)} on the GPU"
    return number(engine.peak_memory_mb) + on_gpu


def _error(engine: Engine) -> str:
    error = "" if engine.relative_error is None else f"{engine.relative_error:.1e}"
    return f"{error} INCORRECT".strip() if engine.correct is False else error
