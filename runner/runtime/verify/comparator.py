"""Decides whether a compiled model's outputs are right.

They are first compared with the original's. Rounding alone can fail that comparison, if the model is ill-conditioned,
rounds to integers, or is built at a lower precision. A float64 run then decides, with tolerances from `RoundingBounds`.

An 8-bit model is compared with a simulation of it. A difference in the last bit can move a value to the next code, and
over many layers the two then drift apart by up to the quantization error. That error therefore sets the tolerance.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from runner.core.interface.arrays import Array
from runner.core.interface.dtypes import is_float
from runner.runtime.verify.compare import compare
from runner.runtime.verify.reference import Reference
from runner.runtime.verify.results import INCONCLUSIVE, STRUCTURED, Check
from runner.runtime.verify.rounding_bounds import MULTIPLE, NEARBY_RUNS, RoundingBounds

_DRIFT, _MAX_DRIFT = 1.5, 0.5
# Two runs that have drifted apart round their activations independently, and so differ by about 1.4 times the error of
# that rounding alone. That error is much smaller than the weights' and varies more, so it gets a wider margin.
_DRIFT_OF_ACTIVATIONS = 3

CheckedOutput = tuple[Check, Array]
"""This pairs an output's check with the expected value that it was compared with."""


class Comparator:
    """Compares outputs with the expected ones for one test case."""

    def __init__(
        self,
        reference: Reference,
        case: str,
        inputs: Sequence[Array],
        rtol: float | None,
        atol: float | None,
        *,
        follows_example: bool = False,
    ) -> None:
        """With `follows_example`, an output is first tried with the relative tolerance that it got on the example.

        That saves the float64 run which a build at a lower precision would need for every test case.
        """
        self.expected = reference.original(inputs)
        inputs = [*inputs, *self.expected[len(self.expected) - len(reference.cut_points) :]]
        self.case, self.inputs, self.follows_example = case, inputs, follows_example
        self._is_structured = case in STRUCTURED
        # The user's absolute bound is meant for values of the example's size.
        self._reference, self._rtol, self._atol = reference, rtol, None if self._is_structured else atol
        self._rounding = RoundingBounds(reference, inputs, self.expected, is_structured=self._is_structured)

    def compare(
        self, names: Sequence[str], outputs: Sequence[Array], example: Sequence[Check] = ()
    ) -> list[CheckedOutput]:
        """Checks each output. `example` has the checks of the same outputs on the example."""
        names = [*names, *self._reference.cut_points]
        if not self._reference.simulated:
            return self._against_original(names, outputs, example)
        # The simulation can stand in for the original only if the graph that it is made from agrees with the original.
        traced = self._against_original(names, self._simulation[0])
        return [
            self._against_simulation(n, names[n], actual) if traced[n][0].passed else traced[n]
            for n, actual in enumerate(outputs)
        ]

    def expected_outputs(self, names: Sequence[str]) -> list[CheckedOutput]:
        """Returns the tolerances and values to check outputs against later, on a machine that lacks the original."""
        verdicts = self.compare(names, self._simulation[1] if self._reference.simulated else self.expected)
        if self._reference.is_lowered and self._rtol is None:
            verdicts = [
                self._rounding.widest_for_precision(n, check.output, self._atol) or (check, golden)
                for n, (check, golden) in enumerate(verdicts)
            ]
        return [(replace(check, relative_error=None, worst_error=None), golden) for check, golden in verdicts]

    def _against_simulation(self, position: int, name: str, actual: Array) -> CheckedOutput:
        original, simulated = self.expected[position], self._simulation[1][position]
        check = self._within_drift(position, name, actual, [simulated])
        if not check.passed and self._rtol is None and self._nearby_simulations:
            nearby = (outputs[position] for outputs in self._nearby_simulations)
            check = self._within_drift(position, name, actual, [simulated, *nearby])
        error, against = compare(name, actual, original).relative_error, f"a simulation of {self._reference.simulates}"
        return replace(check, draw=self.case, against=against, quantization_error=error), simulated

    def _within_drift(self, position: int, name: str, actual: Array, simulations: Sequence[Array]) -> Check:
        """Compares an output with the first simulation. The root mean square of all their errors sets the bounds."""
        errors = [compare(name, simulated, self._without_drift[position]) for simulated in simulations]
        pairs = [(own.relative_error, own.worst_error) for own in errors]
        rtol, atol, first = self._rtol, self._atol, errors[0]
        if first.rtol and first.atol and rtol is None and not any(None in pair for pair in pairs):
            relative, worst = np.sqrt(np.square(np.array(pairs)).mean(0)).tolist()
            drift = _DRIFT_OF_ACTIVATIONS if self._reference.with_rounded_weights else _DRIFT
            drift = MULTIPLE if self._reference.simulates_roughly else drift  # A bfloat16 build gets the same.
            rtol = min(max(first.rtol, drift * relative), _MAX_DRIFT)
            atol = max(first.atol, MULTIPLE * worst) if atol is None else atol
        return compare(name, actual, simulations[0], rtol, atol)

    @functools.cached_property
    def _nearby_simulations(self) -> list[list[Array]]:
        """Returns more samples of the rounding's error, which over a few tokens varies fourfold by chance."""
        run = self._reference.simulated_nearby
        return [run(self.inputs, steps + 1) for steps in range(NEARBY_RUNS)] if run else []

    @functools.cached_property
    def _simulation(self) -> tuple[list[Array], list[Array]]:
        assert self._reference.rounded and self._reference.simulated
        return self._reference.rounded(self.inputs), self._reference.simulated(self.inputs)

    @functools.cached_property
    def _without_drift(self) -> list[Array]:
        """Returns the outputs without the rounding that can drift. Rounded weights are the same in every run."""
        run = self._reference.with_rounded_weights
        return run(self.inputs) if run else self.expected

    def _against_original(
        self, names: Sequence[str], outputs: Sequence[Array], example: Sequence[Check] = ()
    ) -> list[CheckedOutput]:
        verdicts = []
        for position, (name, actual, expected) in enumerate(zip(names, outputs, self.expected, strict=True)):
            is_followed = self.follows_example and example and example[position].relative_error is not None
            check = compare(name, actual, expected, example[position].rtol if is_followed else self._rtol, self._atol)
            verdict = check, expected
            if not check.passed and (actual.shape, actual.dtype) == (expected.shape, expected.dtype):
                verdict = self._float64_check(position, name, actual) or verdict
            verdicts.append((replace(verdict[0], draw=self.case), verdict[1]))
        return verdicts

    def _float64_check(self, position: int, name: str, actual: Array) -> CheckedOutput | None:
        """Checks again an output that differs from the original's. Returns None if the first failure stands."""
        if not self._is_structured:
            return self._rounding.verdict(position, name, actual, self._atol) if self._rtol is None else None
        # The model may not be meant for structured inputs. If PyTorch itself breaks down on them, they show nothing.
        expected = self.expected[position]
        inconclusive = Check(name, against=INCONCLUSIVE), expected
        if not np.isfinite(expected).all() or not is_float(expected.dtype.name):  # Such inputs are full of ties.
            return inconclusive
        verdict = self._rounding.verdict(position, name, actual, None)
        return verdict if (verdict and verdict[0].passed) or self._rounding.is_stable(position) else inconclusive


def compare_all(
    comparators: Sequence[Comparator], names: Sequence[str], outputs: Sequence[Sequence[Array]]
) -> list[list[CheckedOutput]]:
    """Checks the outputs of each test case. The first must be the example. One that was refused has no outputs."""
    first = comparators[0].compare(names, outputs[0])
    example = [check for check, _ in first]
    rest = zip(comparators[1:], outputs[1:], strict=True)
    return [first, *(comparator.compare(names, actual, example) for comparator, actual in rest if actual)]
