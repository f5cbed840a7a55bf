"""Deciding whether a compiled model's outputs are right.

First they are compared with the original's. Rounding alone can fail that: the model may be badly conditioned, it may
round to integers, or a lower precision may have been asked for. Then a float64 run decides, within what `explanations`
finds that rounding can explain.

An 8-bit model is compared with a simulation of it. A last bit can move a value to the next level, and through many
layers the two then drift apart by up to the error of quantizing itself, so that error sets the bound.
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
from runner.runtime.verify.rounding_bounds import MULTIPLE, RoundingBounds

_DRIFT, _WIDEST_DRIFT = 1.5, 0.5

CheckedOutput = tuple[Check, Array]
"""An output's check, and the value that it was held to."""


class Comparator:
    """Judges outputs for one set of inputs."""

    def __init__(
        self,
        reference: Reference,
        draw: str,
        inputs: Sequence[Array],
        rtol: float | None,
        atol: float | None,
        *,
        follows_example: bool = False,
    ) -> None:
        """With `follows_example`, an output first gets the relative bound that it was given on the example.

        That saves the float64 run which a build at a lower precision would need for every set of inputs.
        """
        self.case, self.inputs, self.follows_example = draw, inputs, follows_example
        self._is_structured = draw in STRUCTURED
        # The user's absolute bound is meant for values of the example's size.
        self._reference, self._rtol, self._atol = reference, rtol, None if self._is_structured else atol
        self._expected = reference.original(inputs)
        self._explanations = RoundingBounds(reference, inputs, self._expected, is_structured=self._is_structured)

    def compare(
        self, names: Sequence[str], outputs: Sequence[Array], example: Sequence[Check] = ()
    ) -> list[CheckedOutput]:
        """Gives a verdict for each output. `example` has the checks of the same outputs on the example."""
        if not self._reference.simulated:
            return self._against_original(names, outputs, example)
        # The simulation may speak for the original only if the graph that it is made from does.
        traced = self._against_original(names, self._simulation[0])
        return [
            self._against_simulation(n, names[n], actual) if traced[n][0].passed else traced[n]
            for n, actual in enumerate(outputs)
        ]

    def expected_outputs(self, names: Sequence[str]) -> list[CheckedOutput]:
        """The bounds and values to hold outputs to later, on a machine where only they are at hand."""
        verdicts = self.compare(names, self._simulation[1] if self._reference.simulated else self._expected)
        if self._reference.is_lowered and self._rtol is None:
            verdicts = [
                self._explanations.widest_for_precision(n, check.output, self._atol) or (check, golden)
                for n, (check, golden) in enumerate(verdicts)
            ]
        return [(replace(check, relative_error=None, worst_error=None), golden) for check, golden in verdicts]

    def _against_simulation(self, position: int, name: str, actual: Array) -> CheckedOutput:
        original, simulated = self._expected[position], self._simulation[1][position]
        own, rtol, atol = compare(name, simulated, original), self._rtol, self._atol
        if own.relative_error is not None and own.worst_error is not None and own.rtol and own.atol and rtol is None:
            rtol = min(max(own.rtol, _DRIFT * own.relative_error), _WIDEST_DRIFT)
            atol = max(own.atol, MULTIPLE * own.worst_error) if atol is None else atol
        check, error = compare(name, actual, simulated, rtol, atol), compare(name, actual, original).relative_error
        against = f"a simulation of {self._reference.simulates}"
        return replace(check, draw=self.case, against=against, quantization_error=error), simulated

    @functools.cached_property
    def _simulation(self) -> tuple[list[Array], list[Array]]:
        assert self._reference.rounded and self._reference.simulated
        return self._reference.rounded(self.inputs), self._reference.simulated(self.inputs)

    def _against_original(
        self, names: Sequence[str], outputs: Sequence[Array], example: Sequence[Check] = ()
    ) -> list[CheckedOutput]:
        verdicts = []
        for position, (name, actual, expected) in enumerate(zip(names, outputs, self._expected, strict=True)):
            is_followed = self.follows_example and example and example[position].relative_error is not None
            check = compare(name, actual, expected, example[position].rtol if is_followed else self._rtol, self._atol)
            verdict = check, expected
            if not check.passed and (actual.shape, actual.dtype) == (expected.shape, expected.dtype):
                verdict = self._reconsidered(position, name, actual) or verdict
            verdicts.append((replace(verdict[0], draw=self.case), verdict[1]))
        return verdicts

    def _reconsidered(self, position: int, name: str, actual: Array) -> CheckedOutput | None:
        """Gives the verdict on an output that differs from the original's, unless that difference stands."""
        if not self._is_structured:
            return self._explanations.verdict(position, name, actual, self._atol) if self._rtol is None else None
        # The model may not be meant for these inputs. Where PyTorch itself breaks down on them, they show nothing.
        expected = self._expected[position]
        inconclusive = Check(name, against=INCONCLUSIVE), expected
        if not np.isfinite(expected).all() or not is_float(expected.dtype.name):  # Such inputs are full of ties.
            return inconclusive
        verdict = self._explanations.verdict(position, name, actual, None)
        return verdict if (verdict and verdict[0].passed) or self._explanations.is_stable(position) else inconclusive


def compare_all(
    comparators: Sequence[Comparator], names: Sequence[str], outputs: Sequence[Sequence[Array]]
) -> list[list[CheckedOutput]]:
    """Gives the verdicts for each set of inputs. The first comparator is the example's."""
    first = comparators[0].compare(names, outputs[0])
    example = [check for check, _ in first]
    return [
        first,
        *(
            comparator.compare(names, own, example)
            for comparator, own in zip(comparators[1:], outputs[1:], strict=True)
        ),
    ]
