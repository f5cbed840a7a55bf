"""What a build must match: the original's outputs on the example and on a second draw."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from runner.errors import UsageError, warn
from runner.graph.evaluate import evaluate, outputs_of
from runner.interface.arrays import Array, to_numpy, to_torch
from runner.interface.signature import TensorSpec
from runner.options import Options
from runner.rewrite.decompose import Decomposed, decompose
from runner.sources.program import Program
from runner.verify.draws import second_draw
from runner.verify.judge import Judge, Reference
from runner.verify.records import EXAMPLE, SECOND_DRAW


class Proof:
    """The original is run once for each set of inputs, however many recipes are judged."""

    def __init__(self, program: Program, dtype: str, options: Options) -> None:
        self._program, self._options = program, options
        self._judges: list[Judge] = []
        precision = getattr(torch, dtype)
        self._reference = Reference(
            original=program.run_original,
            exact=functools.partial(self._run_graph, torch.float64),
            rounded=functools.partial(self._run_graph, None if precision == program.dtype else precision),
            is_lowered=precision.itemsize < program.dtype.itemsize,
        )

    @functools.cached_property
    def source(self) -> Decomposed:
        return decompose(self._program.exported, is_training=self._program.is_training)

    @functools.cached_property
    def example(self) -> Judge:
        return self._judge(EXAMPLE, self._program.example)

    def judges(self, specs: Sequence[TensorSpec]) -> list[Judge]:
        """For the example, and for a second draw within the index ranges that `specs` give."""
        if not self._judges:
            self._judges = [self.example]
            try:
                self._judges.append(
                    self._judge(SECOND_DRAW, second_draw(specs, self._program.example, self._options.seed))
                )
            except UsageError:
                warn(
                    "The original model rejects the second set of inputs drawn for it, so only the example is verified."
                )
        return self._judges

    def _judge(self, draw: str, inputs: Sequence[Array]) -> Judge:
        return Judge(self._reference, draw, inputs, self._options.rtol, self._options.atol)

    def _run_graph(self, precision: torch.dtype | None, inputs: Sequence[Array]) -> list[Array]:
        graph, weights = self.source.graph, self.source.weights
        names = [node.name for node in graph.find_nodes(op="placeholder") if node.name not in weights]
        tensors = {name: to_torch(array.copy()) for name, array in zip(names, inputs, strict=True)}
        outputs = outputs_of(graph)
        results = evaluate(outputs, {**weights, **tensors}, precision)
        return [to_numpy(result.to(node.meta["val"].dtype)) for node, result in zip(outputs, results, strict=True)]
