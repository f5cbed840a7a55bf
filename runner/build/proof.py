"""What a build must match: the original's outputs on the example and on other draws."""

from __future__ import annotations

from collections.abc import Sequence

from runner.errors import UsageError, warn
from runner.interface.arrays import Array
from runner.interface.signature import Signature
from runner.options import Options
from runner.verify.draws import second_draw
from runner.verify.judge import Judge, Reference
from runner.verify.records import EXAMPLE, SECOND_DRAW


class Proof:
    """The original is run once for each set of inputs, however many recipes are judged."""

    def __init__(self, reference: Reference, example: Sequence[Array], options: Options) -> None:
        self._reference, self._options = reference, options
        self._judges: list[Judge] = []
        self.example = self._judge(EXAMPLE, example)

    def narrowed(self, signature: Signature) -> Signature:
        """The signature, less the sizes at which the graph is not the original."""
        return signature

    def judges(self, signature: Signature) -> list[Judge]:
        """For the example first, and then for draws within the signature's index ranges and sizes."""
        if not self._judges:
            self._judges = [self.example]
            draw = second_draw(signature.inputs, self.example.inputs, self._options.seed)
            try:
                self._judges.append(self._judge(SECOND_DRAW, draw))
            except UsageError:
                warn(
                    "The original model rejects the second set of inputs drawn for it, so only the example is verified."
                )
        return self._judges

    def _judge(self, draw: str, inputs: Sequence[Array]) -> Judge:
        return Judge(self._reference, draw, inputs, self._options.rtol, self._options.atol)
