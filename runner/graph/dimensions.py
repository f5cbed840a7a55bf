"""Copies what tracing learned about a graph's dynamic sizes into the model's signature."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod
from torch.utils._sympy.value_ranges import bound_sympy

from runner.core.interface.signature import Signature, TensorSpec
from runner.core.interface.sizes import Dimension, Sizes
from runner.graph.evaluate import outputs_of
from runner.graph.nodes import arguments, aten, shape, value
from runner.graph.sizes import Formula, Size, formulas_in, size_of, text_of

_UNBOUNDED = 2**31


def with_traced_sizes(signature: Signature, graph: Graph) -> Signature:
    """Returns the signature with the graph's sizes, bounds and conditions. Each dimension keeps its original name.

    Each time a graph is traced, more of its dimensions may turn out to be equal, or fixed.
    """
    placeholders = graph.find_nodes(op="placeholder")
    inputs = list(zip(signature.inputs, placeholders[len(placeholders) - len(signature.inputs) :], strict=True))
    declared: list[tuple[str, Any]] = [
        (size, traced)
        for spec, node in inputs
        for size, traced in zip(spec.shape, value(node).shape, strict=True)
        if isinstance(size, str) and isinstance(size_of(traced), Formula)
    ]
    symbols: dict[Any, str] = {}
    for size, traced in sorted(declared, key=lambda pair: not (pair[1].node.expr.is_Symbol and pair[0].isidentifier())):
        for symbol in sorted(traced.node.expr.free_symbols, key=str):
            symbols.setdefault(symbol, size if traced.node.expr.is_Symbol and size.isidentifier() else symbol.name)
    names = {symbol.name: name for symbol, name in symbols.items()}
    outputs = zip(signature.outputs, outputs_of(graph)[-len(signature.outputs) :], strict=True)
    return replace(
        signature,
        inputs=tuple(_with_shape(spec, shape(node), names) for spec, node in inputs),
        outputs=tuple(_with_shape(spec, shape(node), names) for spec, node in outputs),
        sizes=_sizes(graph, declared[0][1].node.shape_env, symbols, signature.sizes) if declared else Sizes(),
    )


def require_matching_lengths(graph: Graph) -> None:
    """Records that an attention's values and mask are as long as its keys and queries.

    PyTorch's fused CPU kernel checks none of this, in a trace or in a call, where it reads past the shorter tensor.
    """
    for node in graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        named = arguments(node)
        queries, keys, values = (value(named[name]).shape[-2] for name in ("query", "key", "value"))
        torch._check(keys == values)
        mask = value(named["attn_mask"]).shape if named["attn_mask"] is not None else ()
        for size, length in zip(reversed(mask), (keys, queries), strict=False):
            if not statically_known_true(size == 1):
                torch._check(size == length)


def tied(signature: Signature, ties: Mapping[str, str]) -> Signature:
    """Returns the signature with each dimension that is a key of `ties` replaced by the one that it maps to."""
    dimensions: dict[str, Dimension] = {}
    for item in signature.sizes.dimensions:
        first = dimensions.get(name := ties.get(item.name, item.name), item)
        high = min(filter(None, (first.high, item.high)), default=None)
        dimensions[name] = Dimension(name, max(first.low, item.low), high)
    conditions = sorted({_renamed(condition, ties) for condition in signature.sizes.conditions})
    sizes = Sizes(tuple(dimensions.values()), tuple(conditions))
    inputs = tuple(_with_shape(spec, spec.shape, ties) for spec in signature.inputs)
    outputs = tuple(_with_shape(spec, spec.shape, ties) for spec in signature.outputs)
    return replace(signature, inputs=inputs, outputs=outputs, sizes=sizes)


def _with_shape(spec: TensorSpec, sizes: Sequence[Size | str], names: Mapping[str, str]) -> TensorSpec:
    return replace(spec, shape=tuple(size if isinstance(size, int) else _renamed(str(size), names) for size in sizes))


def _sizes(graph: Graph, environment: Any, symbols: Mapping[Any, str], before: Sizes) -> Sizes:
    lows = {dimension.name: dimension.low for dimension in before.dimensions}
    ranges = {symbol: environment.var_to_range[symbol] for symbol in symbols}
    # Tracing assumes that every size is at least 2. Verification finds out whether 1 works too.
    dimensions = tuple(
        Dimension(
            name,
            low=int(ranges[symbol].lower) if ranges[symbol].lower > 2 else max(1, lows.get(name, 1)),
            high=int(ranges[symbol].upper) if ranges[symbol].upper < _UNBOUNDED else None,
        )
        for symbol, name in symbols.items()
    )
    asserted = (item for items in environment.deferred_runtime_asserts.values() for item in items)
    conditions = (environment.replace(item.expr) for item in (*environment.guards, *asserted))
    on_inputs = (item for item in conditions if item.free_symbols and item.free_symbols <= ranges.keys())
    undecided = (text_of(item) for item in on_inputs if not bound_sympy(item, ranges).lower)
    divisors = (f"{text_of(item)} != 0" for item in _divisors(graph) if item.free_symbols <= ranges.keys())
    names = {symbol.name: name for symbol, name in symbols.items()}
    return Sizes(dimensions, tuple(sorted({_renamed(text, names) for text in (*undecided, *divisors)})))


def _divisors(graph: Graph) -> set[Any]:
    """Returns the sizes that the program divides by and that may be 0, which would make the processor trap."""
    formulas = {formula for node in graph.nodes for formula in formulas_in((node.args, node.kwargs))}
    divisions = (item for formula in formulas for item in formula.symbolic.node.expr.atoms(FloorDiv, Mod, PythonMod))
    return {division.args[1] for division in divisions if not division.args[1].is_nonzero}


def _renamed(formula: str, names: Mapping[str, str]) -> str:
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), formula)
