"""Decides whether a later run is slower than an earlier one, by more than both a threshold and their noise."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from runner.errors import UsageError
from runner.perf.bench.results import OURS, Benchmark, Timing
from runner.perf.bench.saved import SavedRun
from tank.results import Result

Verdict = Literal["slower", "faster", "no change", "too noisy", "wrong", "failed"]

_RESAMPLES = 4000
_FEWEST_ROUNDS = 3
_TAIL_PERCENT = 0.5


@dataclass(frozen=True)
class Change:
    """Holds the later time divided by the earlier, with its 99% interval unless there were too few rounds."""

    ratio: float
    low: float | None
    high: float | None

    @classmethod
    def of(cls, before: Sequence[float], after: Sequence[float]) -> Change:
        """Compares two runs' times per round. Adjacent rounds see similar load, so they are resampled in pairs."""
        ratio = float(np.median(after) / np.median(before))
        if min(len(before), len(after)) < _FEWEST_ROUNDS:
            return cls(ratio, None, None)
        generator, medians = np.random.default_rng(0), []
        for rounds in (before, after):
            starts = generator.integers(len(rounds), size=(_RESAMPLES, -(-len(rounds) // 2)))
            medians.append(np.median(np.take(rounds, np.hstack([starts, starts + 1]), mode="wrap"), axis=1))
        return cls(ratio, *np.percentile(medians[1] / medians[0], [_TAIL_PERCENT, 100 - _TAIL_PERCENT]).tolist())

    def verdict(self, threshold: float) -> Verdict:
        if self.low is None or self.high is None:
            return "too noisy"
        if self.ratio > 1 + threshold:
            return "slower" if self.low > 1 else "too noisy"
        return "faster" if self.ratio < 1 / (1 + threshold) and self.high < 1 else "no change"


@dataclass(frozen=True)
class ComparedCase:
    name: str
    verdict: Verdict
    before_ms: float | None = None
    after_ms: float | None = None
    change: Change | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Comparison(Result):
    regressed: bool
    threshold: float
    relative_to: str | None
    cases: tuple[ComparedCase, ...]
    warnings: tuple[str, ...]


def compare(before: SavedRun, after: SavedRun, threshold: float, peer: str | None = None) -> Comparison:
    earlier, later = _by_name(before), _by_name(after)
    pairs = [(earlier[name], item) for name, item in later.items() if name in earlier]
    cases = [_case(one, other, threshold, peer) for one, other in pairs]
    cases += [ComparedCase(name, "wrong", reason=item.reason) for name, item in later.items() if item.verified is False]
    for failure in after.failures:
        cases.append(ComparedCase(failure.model or "the run", "failed", reason=failure.error.partition("\n")[0]))
    cases = list({case.name: case for case in cases}.values())
    if not cases:
        listed = (", ".join(names) or "no timing" for names in (earlier, later))
        raise UsageError("The runs have nothing in common.\nThe first has {}.\nThe second has {}.".format(*listed))

    warnings = [warning for one, other in pairs for warning in _warnings(one, other, threshold, peer)]
    warnings += [f"Only the first run has {name}." for name in earlier if name not in later]
    warnings += [f"Only the second run has {name}." for name in later if name not in earlier]
    noisy = [case.name for case in cases if case.verdict == "too noisy"]
    warnings += [f"{name} is too noisy to compare. Time more calls." for name in noisy]
    regressed = any(case.verdict in ("slower", "wrong", "failed") for case in cases)
    return Comparison(regressed, threshold, peer, tuple(cases), tuple(dict.fromkeys(warnings)))


def _by_name(run: SavedRun) -> dict[str, Benchmark]:
    """Returns the timed benchmarks by name. Those that share a name are numbered, so they are matched in order."""
    named: dict[str, Benchmark] = {}
    for item in (item for item in run.benchmarks if _timing(item, OURS)):
        numbered = (dataclasses.replace(item, model=f"{item.model} #{n}") for n in itertools.count(2))
        unique = next(candidate for candidate in itertools.chain([item], numbered) if _name(candidate) not in named)
        named[_name(unique)] = unique
    return named


def _name(benchmark: Benchmark) -> str:
    """Returns a name that holds all that must be equal for two timings to be comparable."""
    shapes = " ".join(spec.rpartition("[")[2].removesuffix("]").replace(", ", "x") for spec in benchmark.inputs)
    kind = "dynamic" if benchmark.dynamic else "static"
    return f"{benchmark.model} ({shapes or 'no inputs'}, {benchmark.dtype}, {kind}, {benchmark.device})"


def _timing(benchmark: Benchmark, name: str) -> Timing | None:
    return next((engine.timing for engine in benchmark.engines if engine.name == name), None)


def _round_times(benchmark: Benchmark, name: str, over: str | None = None) -> list[float]:
    """Returns an engine's median time in each round, divided by that of the engine `over` if there is one."""
    if not (timing := _timing(benchmark, name)):
        raise UsageError(f"A run of {_name(benchmark)} has no timing of {name}.\nBench both with --against {name}.")
    return np.divide(timing.round_medians_ms, _round_times(benchmark, over) if over else 1).tolist()  # type: ignore[no-any-return]


def _case(before: Benchmark, after: Benchmark, threshold: float, peer: str | None) -> ComparedCase:
    if peer == OURS:
        raise UsageError(f"--relative-to takes a peer, not {OURS}.\nName one that both runs have, such as eager.")
    change = Change.of(_round_times(before, OURS, peer), _round_times(after, OURS, peer))
    old_ms, new_ms = (timing.median_ms if timing else None for timing in (_timing(before, OURS), _timing(after, OURS)))
    return ComparedCase(_name(after), change.verdict(threshold), old_ms, new_ms, change)


def _warnings(before: Benchmark, after: Benchmark, threshold: float, peer: str | None) -> Iterator[str]:
    one, other = ({**dataclasses.asdict(item.machine), "threads": item.threads} for item in (before, after))
    one_versions, other_versions = one.pop("versions"), other.pop("versions")
    if differences := [f"{key} {one[key]} and {other[key]}" for key in one if one[key] != other[key]]:
        yield f"The machines differ: {'; '.join(differences)}."
    changed = [name for name in one_versions if other_versions.get(name, one_versions[name]) != one_versions[name]]
    if changed:
        yield f"The versions differ: {'; '.join(f'{n} {one_versions[n]} and {other_versions[n]}' for n in changed)}."
    if not peer and (before.noise.warning or after.noise.warning):
        yield f"A run of {_name(after)} was noisy, so its times may have drifted."
    for name in (engine.name for engine in after.engines if engine.name != OURS and engine.timing):
        drift = Change.of(_round_times(before, name), _round_times(after, name)) if _timing(before, name) else None
        if drift and not peer and drift.verdict(threshold) in ("slower", "faster"):
            yield (
                f"{name} changed by {drift.ratio - 1:+.0%} on {_name(after)}. "
                f"If the model is the same, the machine has drifted: use --relative-to {name}."
            )
            return
