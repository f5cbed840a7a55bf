"""Applies the user's metric to the outputs of a build or of a simulation."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from runner.core.interface.arrays import Array, Run, to_torch
from runner.core.interface.dtypes import is_float
from runner.core.interface.signature import Signature
from runner.core.interface.tree import Constructors
from runner.errors import UsageError, summarize
from runner.frontend.padding import MASK
from runner.runtime.verify import metrics
from runner.runtime.verify.metrics import Distances
from runner.tuning.precision.samples import SampleCall

MetricFunction: TypeAlias = Callable[[Any, Any], Any]
Head: TypeAlias = Callable[[Any, Array | None], Array]
"""A head makes what the user sees, such as a sentence's embedding, from the model's result and its attention mask."""

_KEPT_BYTES = 2**30


@dataclass(frozen=True)
class ScoredModel:
    """Describes the model that the distances are measured from."""

    run: Run
    signature: Signature
    constructors: Constructors | None = None
    """A PyTorch model has these, and a metric's function then gets tensors in the model's own classes."""
    head: Head | None = None


class Scorer:
    """Keeps the original's outputs for as many calls as fit in a gigabyte, so that each is computed once."""

    def __init__(self, metric: str | MetricFunction, original: ScoredModel) -> None:
        self._metric, self._original, signature = metric, original, original.signature
        self.name = metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__)
        self.is_function = not isinstance(metric, str)
        masks = (n for n, spec in enumerate(signature.inputs) if spec.name.rpartition(".")[2] == MASK)
        self._mask = next((n for n in masks if len(signature.inputs[n].shape) == 2), None)
        self._names = [spec.name for spec in signature.outputs if spec.name not in signature.state]
        self._expected, self._bytes = dict[SampleCall, list[Array]](), 0

    def mask_of(self, call: SampleCall) -> Array | None:
        return None if self._mask is None else call.inputs[self._mask]

    def distances(self, run: Run, calls: Iterable[SampleCall]) -> Distances:
        """Returns each sample's distance. A metric's function gives one for each call."""
        return [own for call in calls for own in self._compare(self._metric, call, run(call.inputs))]

    def loss(self, call: SampleCall, outputs: Sequence[Array]) -> float:
        """Returns a smooth measure of the error, to which the layers' independent rounding errors each add a part."""
        metric = "kl" if self._metric == "top1" else "l2" if self.is_function else self._metric
        values = [value ** (2 if metric == "l2" else 1) for value, _ in self._compare(metric, call, outputs)]
        if self.is_function:  # It may be 0 for any small error, and the relative error then decides.
            return self._compare(self._metric, call, outputs)[0][0] ** 2 + 1e-3 * float(np.mean(values))
        return float(np.mean(values))

    @property
    def power(self) -> int:
        """The loss grows with about this power of the metric."""
        return 1 if self._metric in ("cosine", "kl") else 2

    def identity(self, call: SampleCall) -> str:
        """Names the metric in a key. A function's name says little, so its value for a known error is added."""
        if not self.is_function:
            return self.name
        noise = functools.partial(np.random.default_rng(0).normal, 1, 0.3)
        moved = [(x * noise(x.shape)).astype(x.dtype) if is_float(x.dtype.name) else x for x in self.expected(call)]
        return f"function {self.name} {self._compare(self._metric, call, moved)[0][0]:.3g}"

    def expected(self, call: SampleCall) -> list[Array]:
        if (outputs := self._expected.get(call)) is None:
            outputs = self._original.run(call.inputs)
            self._refuse_nan(call, outputs)
            self._bytes += sum(array.nbytes for array in outputs)
            if self._bytes < _KEPT_BYTES:
                self._expected[call] = outputs
        return outputs

    def _refuse_nan(self, call: SampleCall, outputs: Sequence[Array]) -> None:
        """Every build gives NaN where the original does, so such a sample would only make the error look smaller."""
        for name, array in zip(self._names, outputs, strict=False):
            if is_float(array.dtype.name) and np.isnan(metrics.without_padding(array, self.mask_of(call))).any():
                raise UsageError(
                    f"The original gives NaN in `{name}` for some samples, and they have no distance.\n"
                    "Leave out the samples that hold NaN or an infinity."
                )

    def _compare(self, metric: str | MetricFunction, call: SampleCall, outputs: Sequence[Array]) -> Distances:
        mask, head, names = self.mask_of(call), self._original.head, self._names
        pair = [list(own[: len(names)]) for own in (outputs, self.expected(call))]
        if head:
            pair, mask, names = [[head(self._result(own, mask), mask)] for own in pair], None, [""]
        if isinstance(metric, str):
            rows = next((len(array) for array in call.inputs if array.ndim), 1)
            return metrics.by_sample(metric, names, pair[0], pair[1], rows, mask)[: call.samples]
        results = [to_torch(own[0]) if head else self._result(own, mask) for own in pair]
        try:
            value = float(metric(*results))
        except Exception as error:
            raise UsageError(
                f"The metric {self.name} fails with {summarize(error)}\n"
                "It must take the outputs and the original's outputs, and return one number."
            ) from error
        if not 0 <= value < math.inf:
            raise UsageError(f"The metric {self.name} returned {value}.\nIt must be a distance, from 0 up.")
        return [(value, 1)]

    def _result(self, outputs: Sequence[Array], mask: Array | None) -> Any:
        """Returns the outputs as the model's caller gets them, with zeros at the padding."""
        arrays, constructors = [metrics.without_padding(x, mask).copy() for x in outputs], self._original.constructors
        leaves = arrays if constructors is None else map(to_torch, arrays)
        return self._original.signature.result.build(iter(leaves), constructors or {})
