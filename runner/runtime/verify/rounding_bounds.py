"""Estimates how much of an output's error rounding can explain.

It measures how far runs that are right by construction lie from a float64 run. These are PyTorch's run at the precision
that is being built, and then runs with random rounding. Each is made only if the earlier ones did not explain enough.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from runner.core.interface.arrays import Array
from runner.core.interface.dtypes import is_float
from runner.errors import UsageError
from runner.runtime.verify.compare import compare, default_rtol
from runner.runtime.verify.reference import Reference
from runner.runtime.verify.results import Check

MULTIPLE = 3
"""An output may be this many times as far from the float64 run as PyTorch is."""

# The default float32 tolerance is some hundred times PyTorch's typical error, which leaves room for algorithms that are
# a little less accurate, such as Winograd's. A structured test case can magnify both errors, and needs such room too.
_STRUCTURED_MULTIPLE = 30
# Random rounding is already coarser than real rounding.
_RANDOM_MULTIPLE = 1.5
# With a larger relative error, PyTorch's own result is too inaccurate to show that ours is right.
_MAX_RTOL = 0.2
_FEW_ELEMENTS, NEARBY_RUNS, _RANDOM_RUNS = 16, 7, 4
_FLOAT64 = "a float64 run"


@dataclass(frozen=True)
class _Bounds:
    rtol: float
    atol: float = 0.0
    """The worst element may be off by this, or by the default fraction of the largest element if that is more."""
    is_random: bool = False
    """If true, the bounds cover runs with random rounding, and so the distance between two correct implementations."""
    is_near_zero: bool = False
    """If true, the output is no larger than the rounding error of larger values, so only `atol` has a meaning."""

    def check(self, name: str, actual: Array, exact: Array, atol: float | None = None) -> Check:
        if self.is_near_zero:
            rtol = 2 * max(self.rtol, compare(name, actual, exact).relative_error or 0)
            check = compare(name, actual, exact, rtol, self.atol if atol is None else atol)
            return replace(check, relative_error=None)
        if atol is None and (check := compare(name, actual, exact, self.rtol)).atol and check.atol >= self.atol:
            return check
        return compare(name, actual, exact, self.rtol, self.atol if atol is None else atol)


class RoundingBounds:
    """Derives the tolerances for one test case, and makes each reference run at most once."""

    def __init__(
        self, reference: Reference, inputs: Sequence[Array], original: Sequence[Array], *, is_structured: bool
    ) -> None:
        self._reference, self._inputs, self._original, self._is_structured = reference, inputs, original, is_structured
        self._random: dict[tuple[int, bool], list[Array] | None] = {}

    def verdict(self, position: int, name: str, actual: Array, atol: float | None) -> tuple[Check, Array] | None:
        """Checks an output within ever wider bounds. Returns None if no float64 run can stand in for the original."""
        if self._runs is None:
            return None
        original, exact, verdict = self._original[position], self._exact(position), None
        if not is_float(exact.dtype.name):
            return self._for_integers(position, name, actual)
        for bounds in self._bounds(position):
            if bounds.is_random and (check := bounds.check(name, actual, original, atol)).passed:
                return check, original
            if self._graph_matches_original(position, bounds):
                verdict = replace(bounds.check(name, actual, exact, atol), against=_FLOAT64), exact
                if verdict[0].passed:
                    break
        return verdict

    def widest_for_precision(self, position: int, name: str, atol: float | None) -> tuple[Check, Array] | None:
        """Returns the bounds that follow from PyTorch's own error, for a build that cannot run on this machine."""
        if self._runs is None or not is_float((exact := self._exact(position)).dtype.name):
            return None
        bounds = [*self._from_pytorch(position)]
        if not bounds or not self._graph_matches_original(position, bounds[-1]):
            return None
        return replace(bounds[-1].check(name, exact, exact, atol), against=_FLOAT64), exact

    def is_stable(self, position: int) -> bool:
        """Tells whether every run that is right by construction gives much the same output."""
        if self._runs is None or not any(True for _ in self._random_outputs(position)):
            return False
        rtol = _MAX_RTOL / self._multiple(position)
        checks = (compare("", output, exact, rtol) for output, exact in self._trusted_runs(position))
        return all(check.passed for check in checks)

    def _exact(self, position: int) -> Array:
        assert self._runs
        return self._runs[0][position]

    def _rounded(self, position: int) -> Array:
        assert self._runs
        return self._runs[1][position]

    def _multiple(self, position: int) -> int:
        is_float32 = self._original[position].dtype == np.float32 and not self._reference.is_lowered
        return _STRUCTURED_MULTIPLE if self._is_structured and is_float32 else MULTIPLE

    def _bounds(self, position: int) -> Iterator[_Bounds]:
        """Yields bounds for an output, each at least as wide as the one before."""
        exact = self._exact(position)
        bounds = _Bounds(default_rtol(exact.dtype.name))
        for bounds in self._from_pytorch(position):
            yield bounds
        for output in self._random_outputs(position):
            yield (bounds := self._widened(bounds, compare("", output, exact)))

    def _from_pytorch(self, position: int) -> Iterator[_Bounds]:
        """Yields bounds from PyTorch's error. With few elements that is noisy, so nearby inputs are measured too."""
        exact, rounded = self._exact(position), self._rounded(position)
        multiple = self._multiple(position)

        def bounds_for(own: Check) -> Iterator[_Bounds]:
            if own.relative_error is not None and own.worst_error is not None:
                rtol = min(max(default_rtol(exact.dtype.name), multiple * own.relative_error), _MAX_RTOL)
                yield _Bounds(rtol, multiple * own.worst_error)

        yield from bounds_for(own := compare("", rounded, exact))
        if exact.size < _FEW_ELEMENTS:  # The worst run may have crossed a discontinuity, so use the second worst.
            checks = [compare("", rounded[position], exact[position]) for exact, rounded in self._nearby_runs]
            yield from bounds_for(max([own, *sorted(checks, key=_worst)[-2:-1]], key=_worst))

    def _widened(self, bounds: _Bounds, random: Check) -> _Bounds:
        """Returns bounds that also cover a run with random rounding."""
        if random.relative_error is None or random.worst_error is None:
            return bounds
        rtol = max(bounds.rtol, _RANDOM_MULTIPLE * random.relative_error)
        atol = max(bounds.atol, MULTIPLE * random.worst_error)
        is_near_zero = rtol > _MAX_RTOL and atol <= self._negligible
        return _Bounds(rtol if is_near_zero else min(rtol, _MAX_RTOL), atol, True, is_near_zero)

    def _graph_matches_original(self, position: int, bounds: _Bounds) -> bool:
        """Tells whether the original agrees with the graph's float64 run, since the graph may be traced wrongly.

        If the original's own rounding error is too large, as PyTorch's is in a large average pool, it too is run in
        float64. ONNX Runtime gets an allowance for the functions that it approximates. Its long sums and norms are also
        less accurate than PyTorch's. Structured test cases expose that, so on those the graph is trusted.
        """
        if self._reference.is_foreign and self._is_structured:
            return True
        original, exact = self._original[position], self._exact(position)
        if bounds.check("", original, exact).passed:
            return True
        if self._original_in_float64 and compare("", original, exact, _MAX_RTOL).passed:
            return compare("", self._original_in_float64[position], exact).passed
        for output in self._random_outputs(position, is_approximate=True) if self._reference.is_foreign else ():
            if (bounds := self._widened(bounds, compare("", output, exact))).check("", original, exact).passed:
                return True
        return False

    def _for_integers(self, position: int, name: str, actual: Array) -> tuple[Check, Array] | None:
        """Passes an integer output if rounding can explain both how many elements differ and by how much.

        The output itself is then kept as the expected value for later checks.
        """
        original, exact = self._original[position], self._exact(position)
        count, worst = 0, 0.0
        for output, its_exact in itertools.chain(self._trusted_runs(position), self._original_runs(position)):
            moved = _distances(output, its_exact)
            count, worst = max(count, MULTIPLE * moved.size), max(worst, moved.max(initial=0))
            differences = _distances(actual, exact), _distances(original, exact)
            most = min(count, max(1, _MAX_RTOL * exact.size))
            if all(own.size <= most and own.max(initial=0) <= worst for own in differences):
                return Check(name, against=_FLOAT64), actual
        return None

    def _trusted_runs(self, position: int) -> Iterator[tuple[Array, Array]]:
        """Yields the output of each run that is right by construction, with the float64 output for its inputs."""
        exact, rounded = self._exact(position), self._rounded(position)
        yield rounded, exact
        yield from ((output, exact) for output in self._random_outputs(position))
        if self._reference.is_lowered:  # Random rounding imitates float32, and misses a lower precision's errors.
            yield from ((rounded[position], exact[position]) for exact, rounded in self._nearby_runs)

    def _original_runs(self, position: int) -> Iterator[tuple[Array, Array]]:
        """Yields the original's output with its own float64 run. Its kernels may round where the graph is exact."""
        if self._original_in_float64:
            yield self._original[position], self._original_in_float64[position]

    def _random_outputs(self, position: int, *, is_approximate: bool = False) -> Iterator[Array]:
        """Yields the outputs with random rounding. If the first two are nearly exact, more would explain nothing."""
        exact, is_exact = self._exact(position), True
        for number in range(_RANDOM_RUNS):
            if (number == 2 and is_exact) or not (run := self._random_run(number, is_approximate)):
                return
            yield run[position]
            is_exact = is_exact and exact.size >= _FEW_ELEMENTS and compare("", run[position], exact).passed

    def _random_run(self, number: int, is_approximate: bool) -> list[Array] | None:
        if (key := (number, is_approximate)) not in self._random:
            self._random[key] = None
            with contextlib.suppress(RuntimeError, IndexError):  # Rounding the other way may give an invalid index.
                if run := self._reference.randomly_rounded:
                    self._random[key] = self._comparable(run(self._inputs, number, is_approximate=is_approximate))
        return self._random[key]

    def _comparable(self, outputs: list[Array]) -> list[Array]:
        """Raises if rounding has changed a size that depends on data."""
        if any(own.shape != original.shape for own, original in zip(outputs, self._original, strict=True)):
            raise RuntimeError("the run's outputs have other shapes than the original's")
        return outputs

    @functools.cached_property
    def _original_in_float64(self) -> list[Array] | None:
        with contextlib.suppress(UsageError):
            if run := self._reference.original_in_float64:
                return [own.astype(like.dtype) for own, like in zip(run(self._inputs), self._original, strict=True)]
        return None

    @functools.cached_property
    def _negligible(self) -> float:
        """Returns float32's default tolerance for values as large as the largest input, or as 1 if that is more."""
        floats = (np.abs(array) for array in self._inputs if is_float(array.dtype.name))
        return default_rtol("float32") * max([1.0, *(float(x[x < 1e30].max(initial=0)) for x in floats)])

    @functools.cached_property
    def _nearby_runs(self) -> list[tuple[list[Array], list[Array]]]:
        nearby = self._reference.nearby
        return [nearby(self._inputs, steps + 1) for steps in range(NEARBY_RUNS)] if nearby else []

    @functools.cached_property
    def _runs(self) -> tuple[list[Array], list[Array]] | None:
        """Returns the outputs of the float64 run, and of PyTorch's run at the precision that is being built."""
        if not self._reference.exact or not self._reference.rounded:
            return None
        try:
            exact, rounded = self._reference.exact(self._inputs), self._reference.rounded(self._inputs)
            return self._comparable(exact), self._comparable(rounded)
        except (RuntimeError, IndexError):  # PyTorch lacks some ops in some precisions. The first verdict then stands.
            return None


def _worst(check: Check) -> float:
    return check.worst_error or 0


def _distances(actual: Array, expected: Array) -> Array:
    """Returns the absolute differences of those elements that differ."""
    differs = actual != expected
    gaps: Array = np.abs(actual[differs].astype(np.float64) - expected[differs].astype(np.float64))
    return gaps.clip(min=1)  # Two large integers may be equal in float64.
