"""Deciding whether a compiled model's outputs are right.

First they are compared with the original's. Rounding alone can fail that: the model may be badly
conditioned, or a lower precision may have been asked for. Then a float64 run decides, and the bound
is a small multiple of PyTorch's own distance from it at the same precision. For an output of a few numbers
that distance is mostly chance, so it is measured on nearby inputs too.

An 8-bit model is compared with a simulation of it. A last bit can move a value to the next level, and through many
layers the two then drift apart by up to the error of quantizing itself, so that error sets the bound.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from runner.errors import UsageError
from runner.interface.arrays import Array, Run
from runner.interface.dtypes import is_float
from runner.verify.compare import compare, default_rtol
from runner.verify.records import Check

_MULTIPLE = 3
# Past this, PyTorch's own result means too little to vouch for ours.
_WIDEST_RTOL = 0.2
_FEW_ELEMENTS, _NEARBY_RUNS = 16, 7
_DRIFT, _WIDEST_DRIFT = 1.5, 0.5


class UnknownAnswerError(UsageError):
    """Raised by an original that is only a stored answer for the example."""


@dataclass(frozen=True)
class Reference:
    """The ways to compute what a model should give. Each returns arrays of the model's own dtypes."""

    original: Run
    exact: Run | None = None
    """The captured graph in float64."""
    rounded: Run | None = None
    """The captured graph in PyTorch, at the precision that is being built."""
    is_lowered: bool = False
    """Whether that precision is below the model's own."""
    simulated: Run | None = None
    """The captured graph with its layers' operands rounded to 8 bits. `rounded` is then at the model's precision."""
    simulates: str = "int8"
    nearby: Callable[[Sequence[Array], int], tuple[list[Array], list[Array]]] | None = None
    """`exact` and `rounded`, with the operands moved by about so many units in the last place."""


class Judge:
    """Judges outputs for one set of inputs."""

    def __init__(
        self, reference: Reference, draw: str, inputs: Sequence[Array], rtol: float | None, atol: float | None
    ) -> None:
        self.draw, self.inputs = draw, inputs
        self._reference, self._rtol, self._atol = reference, rtol, atol
        self._expected = reference.original(inputs)

    def judge(self, names: Sequence[str], outputs: Sequence[Array]) -> list[tuple[Check, Array]]:
        """For each output, its check and the value that it was held to."""
        if not self._reference.simulated:
            return self._against_original(names, outputs)
        # The simulation may speak for the original only if the graph that it is made from does.
        traced = self._against_original(names, self._simulation[0])
        return [
            self._against_simulation(n, names[n], actual) if traced[n][0].passed else traced[n]
            for n, actual in enumerate(outputs)
        ]

    def _against_simulation(self, position: int, name: str, actual: Array) -> tuple[Check, Array]:
        original, simulated, rtol, atol = (
            self._expected[position],
            self._simulation[1][position],
            self._rtol,
            self._atol,
        )
        own = compare(name, simulated, original)
        if own.relative_error is not None and own.worst_error is not None and own.rtol and own.atol and rtol is None:
            rtol = min(max(own.rtol, _DRIFT * own.relative_error), _WIDEST_DRIFT)
            atol = max(own.atol, _MULTIPLE * own.worst_error) if atol is None else atol
        check, error = compare(name, actual, simulated, rtol, atol), compare(name, actual, original).relative_error
        against = f"a simulation of {self._reference.simulates}"
        return replace(check, draw=self.draw, against=against, quantization_error=error), simulated

    @functools.cached_property
    def _simulation(self) -> tuple[list[Array], list[Array]]:
        assert self._reference.rounded and self._reference.simulated
        return self._reference.rounded(self.inputs), self._reference.simulated(self.inputs)

    def _against_original(self, names: Sequence[str], outputs: Sequence[Array]) -> list[tuple[Check, Array]]:
        verdicts = []
        for position, (name, actual, expected) in enumerate(zip(names, outputs, self._expected, strict=True)):
            verdict = compare(name, actual, expected, self._rtol, self._atol), expected
            if not verdict[0].passed:
                verdict = self._appeal(position, name, actual) or verdict
            if not verdict[0].passed:
                verdict = self._appeal(position, name, actual, looks_nearby=True) or verdict
            verdicts.append((replace(verdict[0], draw=self.draw), verdict[1]))
        return verdicts

    def standards(self, names: Sequence[str]) -> list[tuple[Check, Array]]:
        """The bounds and values to hold outputs to later, on a machine where only they are at hand."""
        verdicts = self.judge(names, self._simulation[1] if self._reference.simulated else self._expected)
        if self._reference.is_lowered:
            verdicts = [
                self._appeal(n, check.output, golden, looks_nearby=True) or (check, golden)
                for n, (check, golden) in enumerate(verdicts)
            ]
        return [(replace(check, relative_error=None, worst_error=None), golden) for check, golden in verdicts]

    def _appeal(
        self, position: int, name: str, actual: Array, *, looks_nearby: bool = False
    ) -> tuple[Check, Array] | None:
        original = self._expected[position]
        if self._rtol is not None or not is_float(original.dtype.name) or self._other_runs is None:
            return None
        exact, rounded = (run[position] for run in self._other_runs)
        own = compare(name, rounded, exact)
        if looks_nearby and exact.size < _FEW_ELEMENTS:
            own = self._usual_error(position, own)
        if own.relative_error is None or own.worst_error is None:
            return None
        rtol = min(max(default_rtol(original.dtype.name), _MULTIPLE * own.relative_error), _WIDEST_RTOL)
        # The graph may speak for the original only if the two agree: it was traced, and may have been traced wrongly.
        faithful = compare(name, original, exact, rtol)
        if not faithful.passed:
            return None
        atol = max(faithful.atol or 0, _MULTIPLE * own.worst_error) if self._atol is None else self._atol
        return replace(compare(name, actual, exact, rtol, atol), against="a float64 run"), exact

    def _usual_error(self, position: int, own: Check) -> Check:
        """PyTorch's second largest nearby, if that is more than its `own`. The largest may have crossed a step."""
        checks = [compare(own.output, rounded[position], exact[position]) for exact, rounded in self._nearby_runs]
        ranked = sorted(checks, key=lambda check: check.worst_error or 0)
        return max([own, *ranked[-2:-1]], key=lambda check: check.worst_error or 0)

    @functools.cached_property
    def _nearby_runs(self) -> list[tuple[list[Array], list[Array]]]:
        nearby = self._reference.nearby
        return [nearby(self.inputs, steps + 1) for steps in range(_NEARBY_RUNS)] if nearby else []

    @functools.cached_property
    def _other_runs(self) -> tuple[list[Array], list[Array]] | None:
        if not self._reference.exact or not self._reference.rounded:
            return None
        try:
            return self._reference.exact(self.inputs), self._reference.rounded(self.inputs)
        except RuntimeError:  # PyTorch lacks some ops in some precisions. The first verdict then stands.
            return None
