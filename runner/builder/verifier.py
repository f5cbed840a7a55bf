"""What a build must match: the original's outputs on the example and on other draws."""

from __future__ import annotations

import collections
import contextlib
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
from runner.runtime.verify.compare import compare
from runner.runtime.verify.reference import Reference, UnknownAnswerError
from runner.runtime.verify.results import EXAMPLE, RANDOM_CASE

# How many sizes the original may reject before the search ends.
_ATTEMPTS = 4
# Tells another branch of the model from rounding. Verification then holds that size to the usual bounds.
_SAME_FUNCTION = 0.01
# The seconds that the structured draws may take together, and likewise the one at much larger sizes. A build's own time
# grows with the number of its ops.
_LEAST_ALLOWANCE, _ALLOWANCE_PER_OP = 0.25, 0.003
# The most that this last draw may cost, as a multiple of the example. A device may be far slower than the estimate.
_MOST_GROWTH = 100


class Verifier:
    """The original is run once for each set of inputs, however many recipes are judged."""

    def __init__(self, reference: Reference, example: Sequence[Array], options: Options) -> None:
        self._reference, self._options = reference, options
        self._comparators: list[Comparator] = []
        self._at_sizes: dict[str, Comparator] = {}
        self._ties: dict[str, str] | None = None
        self._ones: dict[str, bool] = {}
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
        """Gives the signature without the sizes that tracing allowed and the original does not.

        Dimensions become one where the original needs them equal. A bound is raised to 2 if the graph, which is traced
        for 2 or more, is not the original at 1.
        """
        if self._ties is None:
            self._ties = self._find_ties(signature)
        signature = tied(signature, self._ties)
        if not self._ones:
            own = self._example_sizes(signature)
            self._ones = {name: size == 1 or self._holds_at_one(signature, own, name) for name, size in own.items()}
        dimensions = [
            item if self._ones[item.name] else replace(item, low=max(item.low, 2))
            for item in signature.sizes.dimensions
        ]
        return replace(signature, sizes=replace(signature.sizes, dimensions=tuple(dimensions)))

    def comparators(self, signature: Signature) -> list[Comparator]:
        """For the example first, and then for draws within the signature's index ranges and sizes."""
        if not self._comparators:
            others = []
            with contextlib.suppress(UnknownAnswerError):
                others = self._second_draw(signature)
                others += self._at_other_sizes(signature) if signature.sizes.dimensions else []
                others += self._structured(signature)
            self._comparators = [self.example, *others]
        return self._comparators

    def _second_draw(self, signature: Signature) -> list[Comparator]:
        try:
            return [
                self._comparator(RANDOM_CASE, random_case(signature.inputs, self.example.inputs, self._options.seed))
            ]
        except UnknownAnswerError:
            raise
        except UsageError:
            warn("The original model rejects the second set of inputs drawn for it, so only the example is verified.")
            return []

    def _structured(self, signature: Signature) -> Iterator[Comparator]:
        """These need a float64 run to tell a fault from bad conditioning. An 8-bit build is fitted to usual values."""
        if not self._reference.seconds or self._reference.simulated:
            return
        left, each = self._allowance, self._reference.seconds(self.example.inputs)
        for draw, inputs in structured_cases(signature.inputs, self.example.inputs, self._options.seed):
            if (left := left - each) < 0:
                return
            with contextlib.suppress(UsageError):
                yield self._comparator(draw, inputs, follows_example=True)

    def _at_other_sizes(self, signature: Signature) -> list[Comparator]:
        own, comparators = self._example_sizes(signature), []
        taken, rejection = [own], "no other sizes meet its conditions"
        for aims in (sizes.smaller(own), sizes.larger(own)):
            for attempt in range(_ATTEMPTS):
                if (values := sizes.near(signature.sizes, own, aims, attempt)) is None or values in taken:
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
        """Sizes that go further than those already taken, and that the build has time for. The costliest is first."""
        if not (seconds := self._reference.seconds):
            return
        own, most = taken[0], min(self._allowance, _MOST_GROWTH * seconds(self.example.inputs))
        for values in filter(None, (sizes.near(signature.sizes, own, aims) for aims in sizes.much_larger(own))):
            is_further = any(size > max(other[name] for other in taken) for name, size in values.items())
            if is_further and seconds([np.broadcast_to(0, spec.shape_at(values)) for spec in signature.inputs]) <= most:
                yield values

    def _find_ties(self, signature: Signature) -> dict[str, str]:
        """Finds the dimensions that the original needs equal, though no traced op says so.

        Such dimensions are equal in the example, and the original rejects a change of any one alone. Each is mapped to
        the first of its group.
        """
        own, ties = self._example_sizes(signature), dict[str, str]()
        if len({*own.values()}) == len(own) or self._accepts(signature, sizes.smaller(own)):
            return {}
        groups = collections.defaultdict(list)
        for name, size in own.items():
            if [*own.values()].count(size) > 1 and not self._accepts(signature, sizes.larger({name: size})):
                groups[size].append(name)
        for size, (first, *others) in groups.items():
            group = dict.fromkeys(others, first)
            if others and self._accepts(tied(signature, group), sizes.larger({first: size})):
                ties |= group
        return ties

    def _accepts(self, signature: Signature, aims: Mapping[str, int]) -> bool:
        own = self._example_sizes(signature)
        try:
            self._comparator_at(signature, sizes.near(signature.sizes, own, aims) or own)
        except UsageError:
            return False
        return True

    def _holds_at_one(self, signature: Signature, own: Mapping[str, int], name: str) -> bool:
        """With the other dimensions as in the example, and larger, since a branch may look at them too."""
        at_one, rest = {**own, name: 1}, {other: size for other, size in own.items() if other != name}
        larger = sizes.near(signature.sizes, at_one, sizes.larger(rest)) if rest else None
        points = [values for values in (at_one, larger) if values and signature.sizes.allow(values)]
        return bool(points) and all(self._holds(signature, values) for values in points)

    def _holds(self, signature: Signature, values: Mapping[str, int]) -> bool:
        """An output that differs by more than rounding usually does gets the full judgement."""
        if not self._reference.exact:
            return True
        inputs = self._inputs_at(signature, values)
        try:
            traced, original = self._reference.exact(inputs), self._reference.original(inputs)
            if all(compare("", *pair, _SAME_FUNCTION).passed for pair in zip(traced, original, strict=True)):
                return True
            comparator = Comparator(replace(self._reference, simulated=None), RANDOM_CASE, inputs, None, None)
            return all(check.passed for check, _ in comparator.compare([""] * len(traced), traced))
        except (UsageError, RuntimeError, IndexError, ValueError):
            return False

    def _example_sizes(self, signature: Signature) -> dict[str, int]:
        values = signature.dimensions_of([array.shape for array in self.example.inputs])
        return {dimension.name: values[dimension.name] for dimension in signature.sizes.dimensions}

    def _inputs_at(self, signature: Signature, values: Mapping[str, int]) -> list[Array]:
        pairs = zip(signature.inputs, self.example.inputs, strict=True)
        inputs = [resized(array, spec.shape_at(values)) for spec, array in pairs]
        return random_case(signature.inputs, inputs, self._options.seed)

    def _comparator_at(
        self, signature: Signature, values: Mapping[str, int], *, follows_example: bool = False
    ) -> Comparator:
        draw = f"draw with {', '.join(f'{item.name} {values[item.name]}' for item in signature.sizes.dimensions)}"
        if draw not in self._at_sizes:
            inputs = self._inputs_at(signature, values)
            self._at_sizes[draw] = self._comparator(draw, inputs, follows_example=follows_example)
        return self._at_sizes[draw]

    def _comparator(self, draw: str, inputs: Sequence[Array], *, follows_example: bool = False) -> Comparator:
        options = self._options
        return Comparator(self._reference, draw, inputs, options.rtol, options.atol, follows_example=follows_example)
