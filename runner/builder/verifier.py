"""Chooses the test cases that a build is verified on, and runs the original model on each."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from runner.builder.unit import CompilationUnit
from runner.core.interface.arrays import Array
from runner.core.interface.signature import Signature
from runner.core.options.table import Options
from runner.errors import UsageError, warn
from runner.graph.dimensions import tied
from runner.runtime.verify import sizes
from runner.runtime.verify.cases import random_case, resized, structured_cases
from runner.runtime.verify.comparator import Comparator
from runner.runtime.verify.compare import compare, kl_divergence
from runner.runtime.verify.reference import Reference, UnknownAnswerError
from runner.runtime.verify.results import EXAMPLE, RANDOM_CASE, SAMPLED_TEXT

# The search for other sizes ends after the original has rejected this many.
_ATTEMPTS = 4
# A relative error above this suggests another branch of the model. Verification itself uses tighter bounds.
_SAME_FUNCTION = 0.01
# The structured cases together may take this many seconds, and so may the case at much larger sizes. The allowance
# grows with the number of ops, as the build's own time does.
_LEAST_ALLOWANCE, _ALLOWANCE_PER_OP = 0.25, 0.003
# The larger case may cost at most this many times the example, since a device may be far slower than estimated.
_MOST_GROWTH = 100
# A case takes this many times longer if runs in float64, with random rounding, must decide it.
_COST_OF_FLOAT64 = 30


class Verifier:
    """Holds a comparator for each test case. The original runs once for each, however many recipes are tried."""

    def __init__(self, reference: Reference, example: Sequence[Array], options: Options) -> None:
        self._reference, self._inputs, self._options = reference, example, options
        self._comparators: list[Comparator] = []
        self._at_sizes: dict[str, Comparator] = {}
        self._ties: dict[str, str] | None = None
        self._allows_one: dict[str, bool] = {}
        self._allowance = _LEAST_ALLOWANCE + _ALLOWANCE_PER_OP * reference.ops
        self.example = self._comparator(EXAMPLE, example)

    @classmethod
    def of(cls, unit: CompilationUnit, options: Options) -> Verifier | None:
        """Checks the unit and runs the original, so that bad inputs are refused before anything is compiled.

        Returns None for a unit that has no original to compare with.
        """
        unit.check()
        return cls(reference, unit.program.example, options) if (reference := unit.reference) else None

    def narrowed(self, signature: Signature) -> Signature:
        """Returns the signature without the sizes that tracing allowed and the original does not.

        Dimensions are merged where the original needs them equal. The graph is traced for sizes of 2 or more, so a
        dimension may be 1 only if the graph agrees with the original there too.
        """
        if self._reference.cases:
            return signature
        if self._ties is None:
            self._ties = self._find_ties(signature)
        signature = tied(signature, self._ties)
        if not self._allows_one:
            given = self._example_sizes(signature)
            self._allows_one = {
                name: size == 1 or self._holds_at_one(signature, given, name) for name, size in given.items()
            }
        dimensions = [
            item if self._allows_one[item.name] else replace(item, low=max(item.low, 2))
            for item in signature.sizes.dimensions
        ]
        return replace(signature, sizes=replace(signature.sizes, dimensions=tuple(dimensions)))

    def comparators(self, signature: Signature) -> list[Comparator]:
        """Returns the example's comparator first, and then those of test cases that the signature allows."""
        if not self._comparators and self._reference.cases:
            self._comparators = [self.example, *itertools.starmap(self._comparator, self._reference.cases().items())]
        if not self._comparators:
            others = []
            with contextlib.suppress(UnknownAnswerError):
                others = self._random(signature)
                if self._reference.is_foreign and any(map(self._needs_float64, others)):
                    self._allowance /= _COST_OF_FLOAT64
                others += self._at_other_sizes(signature) if signature.sizes.dimensions else []
                others += self._structured(signature)
            self._comparators = [self.example, *others]
        return self._comparators

    def kl_divergence(self, outputs: Sequence[Sequence[Array]]) -> float | None:
        """Measures how far a language model's predictions are from the original's, given every test case's outputs."""
        for comparator, own in zip(self._comparators, outputs, strict=True):
            if comparator.case == SAMPLED_TEXT:
                return kl_divergence(comparator.expected[0], own[0])
        return None

    def _random(self, signature: Signature) -> list[Comparator]:
        try:
            return [self._comparator(RANDOM_CASE, self._randomized(signature, self._inputs))]
        except UnknownAnswerError:
            raise
        except UsageError:
            warn("The original model rejects the second set of inputs drawn for it, so only the example is verified.")
            return []

    def _needs_float64(self, comparator: Comparator) -> bool:
        """Tells whether even PyTorch's run of the graph differs from the original by more than the usual tolerance."""
        with contextlib.suppress(RuntimeError, IndexError):
            outputs = self._reference.rounded(comparator.inputs) if self._reference.rounded else comparator.expected
            return not all(compare("", *pair).passed for pair in zip(outputs, comparator.expected, strict=True))
        return False

    def _structured(self, signature: Signature) -> Iterator[Comparator]:
        """Yields the cases with extreme or nearly constant values, as far as there is time for them.

        They need a float64 run to tell a fault from bad conditioning, and an 8-bit build is not calibrated for them.
        """
        if not self._reference.seconds or self._reference.simulated:
            return
        left, each = self._allowance, self._reference.seconds(self._inputs)
        seed, is_staged = self._options.seed, bool(signature.host_code)
        for case, inputs in structured_cases(signature.inputs, self._inputs, seed, keeps_settings=is_staged):
            if (left := left - each) < 0:
                return
            with contextlib.suppress(UsageError):
                yield self._comparator(case, inputs, follows_example=True)

    def _at_other_sizes(self, signature: Signature) -> list[Comparator]:
        given, comparators = self._example_sizes(signature), []
        taken, rejection = [given], "no other sizes meet its conditions"
        is_costly = len(given) > 1 and self._seconds_at(signature, sizes.larger(given)) > self._allowance
        for wanted in (sizes.smaller(given), *(sizes.each_larger(given) if is_costly else [sizes.larger(given)])):
            for attempt in range(_ATTEMPTS):
                if (values := sizes.near(signature.sizes, given, wanted, attempt)) is None or values in taken:
                    continue
                try:
                    comparators.append(self._comparator_at(signature, values))
                    taken.append(values)
                    break
                except UsageError as error:
                    rejection = str(error).partition("\n")[0]
        if not comparators:
            raise UsageError(
                f"The model cannot be verified at any size but the example's: {rejection}\nCompile it for fixed shapes."
            )
        smallest = {dimension.name: dimension.low for dimension in signature.sizes.dimensions}
        if smallest not in taken and signature.sizes.allow(smallest):
            with contextlib.suppress(UsageError):
                comparators.append(self._comparator_at(signature, smallest))
        for values in self._much_larger(signature, taken):
            with contextlib.suppress(UsageError):
                return [*comparators, self._comparator_at(signature, values, follows_example=True)]
        return comparators

    def _much_larger(self, signature: Signature, taken: Sequence[Mapping[str, int]]) -> Iterator[dict[str, int]]:
        """Yields sizes beyond those already taken that the build has time to verify, with the costliest first."""
        if not (seconds := self._reference.seconds):
            return
        given, most = taken[0], min(self._allowance, _MOST_GROWTH * seconds(self._inputs))
        for values in filter(None, (sizes.near(signature.sizes, given, wanted) for wanted in sizes.much_larger(given))):
            is_further = any(size > max(other[name] for other in taken) for name, size in values.items())
            if is_further and self._seconds_at(signature, values) <= most:
                yield values

    def _seconds_at(self, signature: Signature, values: Mapping[str, int]) -> float:
        seconds = self._reference.seconds
        return seconds([np.broadcast_to(0, spec.shape_at(values)) for spec in signature.inputs]) if seconds else 0

    def _find_ties(self, signature: Signature) -> dict[str, str]:
        """Finds the dimensions that the original needs equal, though no traced op says so.

        Such dimensions are equal in the example, and the original rejects a change of any one alone. Each is mapped to
        the first of its group.
        """
        given, ties = self._example_sizes(signature), dict[str, str]()
        if len({*given.values()}) == len(given) or self._accepts(signature, sizes.smaller(given)):
            return {}
        groups = collections.defaultdict(list)
        for name, size in given.items():
            if [*given.values()].count(size) > 1 and not self._accepts(signature, sizes.larger({name: size})):
                groups[size].append(name)
        for size, (first, *others) in groups.items():
            group = dict.fromkeys(others, first)
            if others and self._accepts(tied(signature, group), sizes.larger({first: size})):
                ties |= group
        return ties

    def _accepts(self, signature: Signature, wanted: Mapping[str, int]) -> bool:
        given = self._example_sizes(signature)
        try:
            self._comparator_at(signature, sizes.near(signature.sizes, given, wanted) or given)
        except UsageError:
            return False
        return True

    def _holds_at_one(self, signature: Signature, given: Mapping[str, int], name: str) -> bool:
        """Tells whether the graph is right where a dimension is 1. A branch may read the others too, so they vary."""
        at_one, rest = {**given, name: 1}, {other: size for other, size in given.items() if other != name}
        larger = sizes.near(signature.sizes, at_one, sizes.larger(rest)) if rest else None
        points = [values for values in (at_one, larger) if values and signature.sizes.allow(values)]
        return bool(points) and all(self._holds(signature, values) for values in points)

    def _holds(self, signature: Signature, values: Mapping[str, int]) -> bool:
        """Tells whether the traced graph agrees with the original at these sizes, within what rounding explains."""
        if not self._reference.exact:
            return True
        inputs, unquantized = self._inputs_at(signature, values), replace(self._reference, simulated=None)
        try:
            comparator = Comparator(unquantized, RANDOM_CASE, inputs, None, None)
            traced = self._reference.exact(comparator.inputs)
            if all(compare("", *pair, _SAME_FUNCTION).passed for pair in zip(traced, comparator.expected, strict=True)):
                return True
            return all(check.passed for check, _ in comparator.compare([""] * len(signature.outputs), traced))
        except (UsageError, RuntimeError, IndexError, ValueError):
            return False

    def _example_sizes(self, signature: Signature) -> dict[str, int]:
        values = signature.dimensions_of([array.shape for array in self._inputs])
        return {dimension.name: values[dimension.name] for dimension in signature.sizes.dimensions}

    def _inputs_at(self, signature: Signature, values: Mapping[str, int]) -> list[Array]:
        pairs = zip(signature.inputs, self._inputs, strict=True)
        return self._randomized(signature, [resized(array, spec.shape_at(values)) for spec, array in pairs])

    def _randomized(self, signature: Signature, inputs: Sequence[Array]) -> list[Array]:
        return random_case(signature.inputs, inputs, self._options.seed)

    def _comparator_at(
        self, signature: Signature, values: Mapping[str, int], *, follows_example: bool = False
    ) -> Comparator:
        case = f"draw with {', '.join(f'{item.name} {values[item.name]}' for item in signature.sizes.dimensions)}"
        if case not in self._at_sizes:
            inputs = self._inputs_at(signature, values)
            self._at_sizes[case] = self._comparator(case, inputs, follows_example=follows_example)
        return self._at_sizes[case]

    def _comparator(self, case: str, inputs: Sequence[Array], *, follows_example: bool = False) -> Comparator:
        options = self._options
        return Comparator(self._reference, case, inputs, options.rtol, options.atol, follows_example=follows_example)
