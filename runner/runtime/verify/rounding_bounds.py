"""How much of an output's error rounding can explain.

The measure is the distance from a float64 run of other runs that are right by construction: PyTorch's at the precision
that is being built, and then runs with random rounding. Each is made only if the ones before it did not explain enough.
"""

from __future__ import annotations

import contextlib
import functools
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

# The usual bound of float32 is some hundred times PyTorch's usual error, and leaves room for algorithms that are a
# little less accurate, such as Winograd's. A structured draw can magnify both errors, and must leave such room too.
_STRUCTURED_MULTIPLE = 30
# Random rounding is already coarser than real rounding.
_RANDOM_MULTIPLE = 1.5
# Past this, PyTorch's own result means too little to vouch for ours.
_WIDEST_RTOL = 0.2
_FEW_ELEMENTS, _NEARBY_RUNS, _RANDOM_RUNS = 16, 7, 4
_FLOAT64 = "a float64 run"


@dataclass(frozen=True)
class _Bounds:
    rtol: float
    atol: float = 0.0
    """The worst element may be off by this, or by the usual share of the largest."""
    is_random: bool = False
    """Whether they cover runs with random rounding, and so the distance between any two right implementations."""
    is_near_zero: bool = False
    """Whether the output is no more than the rounding error of larger values, so that only `atol` has a meaning."""

    def check(self, name: str, actual: Array, exact: Array, atol: float | None = None) -> Check:
        if self.is_near_zero:
            rtol = 2 * max(self.rtol, compare(name, actual, exact).relative_error or 0)
            check = compare(name, actual, exact, rtol, self.atol if atol is None else atol)
            return replace(check, relative_error=None)
        if atol is None and (check := compare(name, actual, exact, self.rtol)).atol and check.atol >= self.atol:
            return check
        return compare(name, actual, exact, self.rtol, self.atol if atol is None else atol)


class RoundingBounds:
    """Makes the runs for one set of inputs, each at most once."""

    def __init__(
        self, reference: Reference, inputs: Sequence[Array], original: Sequence[Array], *, is_structured: bool
    ) -> None:
        self._reference, self._inputs, self._original, self._is_structured = reference, inputs, original, is_structured
        self._random: dict[tuple[int, bool], list[Array] | None] = {}

    def verdict(self, position: int, name: str, actual: Array, atol: float | None) -> tuple[Check, Array] | None:
        """Checks an output within ever wider bounds. Gives None if the float64 run cannot speak for the original."""
        if self._runs is None:
            return None
        original, exact, verdict = self._original[position], self._runs[0][position], None
        if not is_float(exact.dtype.name):
            return self._for_integers(position, name, actual)
        for bounds in self._bounds(position):
            if bounds.is_random and (check := bounds.check(name, actual, original, atol)).passed:
                return check, original
            if self._is_faithful(position, bounds):
                verdict = replace(bounds.check(name, actual, exact, atol), against=_FLOAT64), exact
                if verdict[0].passed:
                    break
        return verdict

    def widest_for_precision(self, position: int, name: str, atol: float | None) -> tuple[Check, Array] | None:
        """The bounds that PyTorch's own error gives, for a build that cannot be run here."""
        if self._runs is None or not is_float((exact := self._runs[0][position]).dtype.name):
            return None
        bounds = [*self._from_pytorch(position)]
        if not bounds or not self._is_faithful(position, bounds[-1]):
            return None
        return replace(bounds[-1].check(name, exact, exact, atol), against=_FLOAT64), exact

    def is_stable(self, position: int) -> bool:
        """Whether every run that is right by construction gives much the same output."""
        if self._runs is None or not any(True for _ in self._random_outputs(position)):
            return False
        rtol = _WIDEST_RTOL / self._multiple(position)
        checks = (compare("", output, exact, rtol) for output, exact in self._right_runs(position))
        return all(check.passed for check in checks)

    def _multiple(self, position: int) -> int:
        is_float32 = self._original[position].dtype == np.float32 and not self._reference.is_lowered
        return _STRUCTURED_MULTIPLE if self._is_structured and is_float32 else MULTIPLE

    def _bounds(self, position: int) -> Iterator[_Bounds]:
        """Each is at least as wide as the one before."""
        assert self._runs
        exact = self._runs[0][position]
        bounds = _Bounds(default_rtol(exact.dtype.name))
        for bounds in self._from_pytorch(position):
            yield bounds
        for output in self._random_outputs(position):
            yield (bounds := self._widened(bounds, compare("", output, exact)))

    def _from_pytorch(self, position: int) -> Iterator[_Bounds]:
        """With few elements, one measurement of PyTorch's error is mostly chance, so it is repeated nearby."""
        assert self._runs
        exact, rounded = (run[position] for run in self._runs)
        multiple = self._multiple(position)

        def bounds_for(own: Check) -> Iterator[_Bounds]:
            if own.relative_error is not None and own.worst_error is not None:
                rtol = min(max(default_rtol(exact.dtype.name), multiple * own.relative_error), _WIDEST_RTOL)
                yield _Bounds(rtol, multiple * own.worst_error)

        yield from bounds_for(own := compare("", rounded, exact))
        if exact.size < _FEW_ELEMENTS:  # The largest may have crossed a step, so the second largest counts.
            checks = [compare("", rounded[position], exact[position]) for exact, rounded in self._nearby_runs]
            yield from bounds_for(max([own, *sorted(checks, key=_worst)[-2:-1]], key=_worst))

    def _widened(self, bounds: _Bounds, random: Check) -> _Bounds:
        """Gives the bounds that also cover a run with random rounding."""
        if random.relative_error is None or random.worst_error is None:
            return bounds
        rtol = max(bounds.rtol, _RANDOM_MULTIPLE * random.relative_error)
        atol = max(bounds.atol, MULTIPLE * random.worst_error)
        is_near_zero = rtol > _WIDEST_RTOL and atol <= self._negligible
        return _Bounds(rtol if is_near_zero else min(rtol, _WIDEST_RTOL), atol, True, is_near_zero)

    def _is_faithful(self, position: int, bounds: _Bounds) -> bool:
        """Whether the original agrees with the float64 run. The graph was traced, and may have been traced wrongly.

        An original whose own rounding takes it too far, as PyTorch's does in a large average pool, is run in float64.
        ONNX Runtime approximates some functions. Its long sums and its norms are less accurate than PyTorch's too,
        which a structured draw brings out, so there the graph is trusted.
        """
        if self._reference.is_foreign and self._is_structured:
            return True
        assert self._runs
        original, exact = self._original[position], self._runs[0][position]
        if bounds.check("", original, exact).passed:
            return True
        if self._original_in_float64 and compare("", original, exact, _WIDEST_RTOL).passed:
            return compare("", self._original_in_float64[position], exact).passed
        for output in self._random_outputs(position, is_approximate=True) if self._reference.is_foreign else ():
            if (bounds := self._widened(bounds, compare("", output, exact))).check("", original, exact).passed:
                return True
        return False

    def _for_integers(self, position: int, name: str, actual: Array) -> tuple[Check, Array] | None:
        """As many elements may differ from the original's as rounding moves, and by no more than it moves them.

        The value that is kept for later checks is then the output itself.
        """
        assert self._runs
        original, exact = self._original[position], self._runs[0][position]
        count, worst = 0, 0.0
        for output, its_exact in self._right_runs(position):
            moved = _distances(output, its_exact)
            count, worst = max(count, MULTIPLE * moved.size), max(worst, moved.max(initial=0))
            differences = _distances(actual, exact), _distances(original, exact)
            most = min(count, max(1, _WIDEST_RTOL * exact.size))
            if all(own.size <= most and own.max(initial=0) <= worst for own in differences):
                return Check(name, against=_FLOAT64), actual
        return None

    def _right_runs(self, position: int) -> Iterator[tuple[Array, Array]]:
        """Gives the output of each run that is right by construction, with that of the float64 run on its inputs."""
        assert self._runs
        exact, rounded = (run[position] for run in self._runs)
        yield rounded, exact
        yield from ((output, exact) for output in self._random_outputs(position))
        if self._reference.is_lowered:  # Random rounding is that of float32, so it does not cross these wider steps.
            yield from ((rounded[position], exact[position]) for exact, rounded in self._nearby_runs)

    def _random_outputs(self, position: int, *, is_approximate: bool = False) -> Iterator[Array]:
        """Ends after the first two runs if they are as good as exact, because more would explain nothing."""
        assert self._runs
        exact, is_exact = self._runs[0][position], True
        for number in range(_RANDOM_RUNS):
            if (number == 2 and is_exact) or not (run := self._random_run(number, is_approximate)):
                return
            yield run[position]
            is_exact = is_exact and exact.size >= _FEW_ELEMENTS and compare("", run[position], exact).passed

    def _random_run(self, number: int, is_approximate: bool) -> list[Array] | None:
        if (key := (number, is_approximate)) not in self._random:
            self._random[key] = None
            with contextlib.suppress(RuntimeError, IndexError):  # A step that it crosses may lead to an invalid index.
                if run := self._reference.randomly_rounded:
                    self._random[key] = run(self._inputs, number, is_approximate=is_approximate)
        return self._random[key]

    @functools.cached_property
    def _original_in_float64(self) -> list[Array] | None:
        with contextlib.suppress(UsageError):
            if run := self._reference.original_in_float64:
                return [own.astype(like.dtype) for own, like in zip(run(self._inputs), self._original, strict=True)]
        return None

    @functools.cached_property
    def _negligible(self) -> float:
        """An error that is within float32's bound for values of the inputs' size, or of size 1."""
        floats = (np.abs(array) for array in self._inputs if is_float(array.dtype.name))
        return default_rtol("float32") * max([1.0, *(float(x[x < 1e30].max(initial=0)) for x in floats)])

    @functools.cached_property
    def _nearby_runs(self) -> list[tuple[list[Array], list[Array]]]:
        nearby = self._reference.nearby
        return [nearby(self._inputs, steps + 1) for steps in range(_NEARBY_RUNS)] if nearby else []

    @functools.cached_property
    def _runs(self) -> tuple[list[Array], list[Array]] | None:
        """The float64 run, and PyTorch's at the precision that is being built."""
        if not self._reference.exact or not self._reference.rounded:
            return None
        try:
            return self._reference.exact(self._inputs), self._reference.rounded(self._inputs)
        except (RuntimeError, IndexError):  # PyTorch lacks some ops in some precisions. The first verdict then stands.
            return None


def _worst(check: Check) -> float:
    return check.worst_error or 0


def _distances(actual: Array, expected: Array) -> Array:
    """How far apart the elements are that differ."""
    differs = actual != expected
    gaps: Array = np.abs(actual[differs].astype(np.float64) - expected[differs].astype(np.float64))
    return gaps.clip(min=1)  # Two large integers may be equal in float64.
