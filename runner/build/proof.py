"""What a build must match: the original's outputs on the example and on other draws."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from runner.errors import UsageError, warn
from runner.interface.arrays import Array
from runner.interface.signature import Signature
from runner.options import Options
from runner.verify.compare import compare
from runner.verify.draws import other_sizes, resized, second_draw
from runner.verify.judge import Judge, Reference, UnknownAnswerError
from runner.verify.records import EXAMPLE, SECOND_DRAW

# How many sizes the original may reject before the search ends.
_ATTEMPTS = 4
# Tells another branch of the model from rounding. Verification then holds that size to the usual bounds.
_SAME_FUNCTION = 0.01


class Proof:
    """The original is run once for each set of inputs, however many recipes are judged."""

    def __init__(self, reference: Reference, example: Sequence[Array], options: Options) -> None:
        self._reference, self._options = reference, options
        self._judges: list[Judge] = []
        self._ones: dict[str, bool] = {}
        self.example = self._judge(EXAMPLE, example)

    def narrowed(self, signature: Signature) -> Signature:
        """Raises a dimension's bound to 2 if the graph, which is traced for 2 or more, is not the original at 1."""
        if not self._ones:
            own = self._example_sizes(signature)
            self._ones = {name: size == 1 or self._holds_at_one(signature, own, name) for name, size in own.items()}
        dimensions = [
            item if self._ones[item.name] else replace(item, low=max(item.low, 2))
            for item in signature.sizes.dimensions
        ]
        return replace(signature, sizes=replace(signature.sizes, dimensions=tuple(dimensions)))

    def judges(self, signature: Signature) -> list[Judge]:
        """For the example first, and then for draws within the signature's index ranges and sizes."""
        if not self._judges:
            others = []
            with contextlib.suppress(UnknownAnswerError):
                others = self._second_draw(signature)
                others += self._at_other_sizes(signature) if signature.sizes.dimensions else []
            self._judges = [self.example, *others]
        return self._judges

    def _second_draw(self, signature: Signature) -> list[Judge]:
        try:
            return [self._judge(SECOND_DRAW, second_draw(signature.inputs, self.example.inputs, self._options.seed))]
        except UnknownAnswerError:
            raise
        except UsageError:
            warn("The original model rejects the second set of inputs drawn for it, so only the example is verified.")
            return []

    def _at_other_sizes(self, signature: Signature) -> list[Judge]:
        own, sizes, judges = self._example_sizes(signature), signature.sizes, []
        taken, rejection = [own], "no other sizes meet its conditions"
        for larger in (False, True):
            candidates = (values for values in other_sizes(sizes, own, larger=larger) if values not in taken)
            for values in itertools.islice(candidates, _ATTEMPTS):
                try:
                    judges.append(self._judge_at(signature, values))
                    taken.append(values)
                    break
                except UsageError as error:
                    rejection = str(error).partition("\n")[0]
        if not judges:
            raise UsageError(
                f"The model cannot be verified at any size but the example's: {rejection}\nCompile it for fixed shapes."
            )
        smallest = {dimension.name: dimension.low for dimension in sizes.dimensions}
        if smallest not in taken and sizes.allow(smallest):
            with contextlib.suppress(UsageError):
                judges.append(self._judge_at(signature, smallest))
        return judges

    def _holds_at_one(self, signature: Signature, own: Mapping[str, int], name: str) -> bool:
        """With the other dimensions as in the example, and larger, since a branch may look at them too."""
        rest = replace(signature.sizes, dimensions=tuple(d for d in signature.sizes.dimensions if d.name != name))
        larger = itertools.islice(other_sizes(rest, {**own, name: 1}, larger=True), 1) if rest.dimensions else ()
        points = [values for values in ({**own, name: 1}, *larger) if signature.sizes.allow(values)]
        return bool(points) and all(self._holds(signature, values) for values in points)

    def _holds(self, signature: Signature, values: Mapping[str, int]) -> bool:
        if not self._reference.exact:
            return True
        inputs = self._inputs_at(signature, values)
        try:
            pairs = zip(self._reference.exact(inputs), self._reference.original(inputs), strict=True)
            return all(compare("", traced, original, _SAME_FUNCTION).passed for traced, original in pairs)
        except (UsageError, RuntimeError, IndexError, ValueError):
            return False

    def _example_sizes(self, signature: Signature) -> dict[str, int]:
        return signature.dimensions_of([array.shape for array in self.example.inputs])

    def _inputs_at(self, signature: Signature, values: Mapping[str, int]) -> list[Array]:
        pairs = zip(signature.inputs, self.example.inputs, strict=True)
        inputs = [resized(array, spec.shape_at(values)) for spec, array in pairs]
        return second_draw(signature.inputs, inputs, self._options.seed)

    def _judge_at(self, signature: Signature, values: Mapping[str, int]) -> Judge:
        name = f"draw with {', '.join(f'{name} {size}' for name, size in values.items())}"
        return self._judge(name, self._inputs_at(signature, values))

    def _judge(self, draw: str, inputs: Sequence[Array]) -> Judge:
        return Judge(self._reference, draw, inputs, self._options.rtol, self._options.atol)
