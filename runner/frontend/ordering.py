"""Finds out whether a model depends on the order of the items in a dict argument, or of its extra keywords.

A graph records only what the model did for the example's order. So we trace other orders too, and compare the graphs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from runner.core.interface.arrays import Array, as_bytes, to_numpy
from runner.core.interface.signature import Signature
from runner.core.interface.tree import Order, fields_of, flatten, rebuilt
from runner.errors import RunnerError
from runner.frontend.tracing import Tracer
from runner.graph.digest import graph_digest

Permutation = Callable[[list[Any]], list[Any]]


def order_of(tracer: Tracer, exported: ExportedProgram, example: Sequence[Array], signature: Signature) -> Order:
    """Returns how the model depends on order. `exported` is the tracer's result for the example."""
    dicts = list(_dicts_in((tracer.arguments.args, list(tracer.arguments.kwargs.values()))))
    counts = [count for count in (*map(len, dicts), len(signature.extra_keywords)) if count > 1]
    if not counts:
        return "any"
    # A reversal swaps every pair of items, but leaves the middle one of an odd number in its place.
    permutations = [_reversed, *([_rotated] if any(count % 2 for count in counts) else [])]
    expected = _fingerprint(tracer, exported)

    def is_unchanged(permutation: Permutation, *, moves_values: bool) -> bool:
        other = _ReorderingTracer(tracer, permutation, moves_values=moves_values)
        try:
            return _fingerprint(other, other.trace(example, signature.inputs)) == expected
        except RunnerError:
            return False

    if all(is_unchanged(permutation, moves_values=True) for permutation in permutations):
        return "any"
    if dicts and all(map(_has_alike_values, dicts)):
        return "positional" if all(is_unchanged(item, moves_values=False) for item in permutations) else "fixed"
    return "fixed"


class _ReorderingTracer(Tracer):
    """Calls the model with the keys of each dict permuted. The values go with their keys, or stay where they are."""

    def __init__(self, tracer: Tracer, permutation: Permutation, *, moves_values: bool) -> None:
        super().__init__(tracer.original, tracer.arguments, tracer.axes, tracer.padding, tracer.kept.tensors)
        self.found, self.takes_over_calls = tracer.found, tracer.takes_over_calls
        self.updates, self.permutation, self.moves_values = tracer.updates, permutation, moves_values

    def bind(self, tensors: Sequence[torch.Tensor]) -> Callable[[], Any]:
        call: Any = super().bind(tensors)
        keywords = {name: self._reordered(call.keywords[name]) for name in self.permutation([*call.keywords])}
        return functools.partial(self.original, *self._reordered(call.args), **keywords)

    def _reordered(self, value: Any) -> Any:
        if (fields := fields_of(value)) is None:
            return value
        fields = {key: self._reordered(item) for key, item in fields.items()}
        if isinstance(value, Mapping):
            keys = self.permutation([*fields])
            fields = dict(zip(keys, map(fields.get, keys) if self.moves_values else fields.values(), strict=True))
        return rebuilt(value, fields)


def _reversed(keys: list[Any]) -> list[Any]:
    return keys[::-1]


def _rotated(keys: list[Any]) -> list[Any]:
    return keys[1:] + keys[:1]


def _fingerprint(tracer: Tracer, exported: ExportedProgram) -> object:
    """Identifies a trace. Constants are hashed, since a graph only numbers the tensors that are not parameters."""
    constants = [hash(as_bytes(to_numpy(tensor.contiguous())).tobytes()) for tensor in exported.constants.values()]
    return graph_digest(exported.graph_module), tracer.notes.result, constants


def _dicts_in(value: Any) -> Iterator[Mapping[Any, Any]]:
    if isinstance(value, Mapping):
        yield value
    for item in (fields_of(value) or {}).values():
        yield from _dicts_in(item)


def _has_alike_values(items: Mapping[Any, Any]) -> bool:
    """Returns whether all values have the same structure, shapes and dtypes, and so could swap places."""

    def form(value: Any) -> object:
        leaves: dict[str, Any] = {}
        return flatten(value, "", leaves, {}), *((tensor.shape, tensor.dtype) for tensor in leaves.values())

    return len({*map(form, items.values())}) <= 1
