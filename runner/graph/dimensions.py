"""What tracing found out about a graph's dynamic sizes, in the form that a signature keeps."""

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
from runner.graph.nodes import arguments, aten, value
from runner.graph.sizes import Formula, formulas_in, size_of, text_of

_UNBOUNDED = 2**31


def restated(signature: Signature, graph: Graph) -> Signature:
    """The signature with the graph's sizes, bounds and conditions. A dimension keeps the name that it had first.

    Each tracing of a graph may tie more of its dimensions together, or fix them.
    """
    placeholders = graph.find_nodes(op="placeholder")
    inputs = [value(node) for node in placeholders[len(placeholders) - len(signature.inputs) :]]
    stated: list[tuple[str, Any]] = [
        (size, traced)
        for spec, tensor in zip(signature.inputs, inputs, strict=True)
        for size, traced in zip(spec.shape, tensor.shape, strict=True)
        if isinstance(size, str) and isinstance(size_of(traced), Formula)
    ]
    symbols: dict[Any, str] = {}
    for size, traced in sorted(stated, key=lambda pair: not (pair[1].node.expr.is_Symbol and pair[0].isidentifier())):
        for symbol in sorted(traced.node.expr.free_symbols, key=str):
            symbols.setdefault(symbol, size if traced.node.expr.is_Symbol and size.isidentifier() else symbol.name)
    names = {symbol.name: name for symbol, name in symbols.items()}
    outputs = [value(node) for node in outputs_of(graph)][-len(signature.outputs) :]
    return replace(
        signature,
        inputs=_with_shapes(signature.inputs, inputs, names),
        outputs=_with_shapes(signature.outputs, outputs, names),
        sizes=_sizes(graph, stated[0][1].node.shape_env, symbols, signature.sizes) if stated else Sizes(),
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
    """The signature in which each dimension that `ties` maps to another is replaced by that one."""

    def respelled(specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
        return tuple(
            replace(spec, shape=tuple(size if isinstance(size, int) else _renamed(size, ties) for size in spec.shape))
            for spec in specs
        )

    dimensions: dict[str, Dimension] = {}
    for item in signature.sizes.dimensions:
        first = dimensions.get(name := ties.get(item.name, item.name), item)
        high = min(filter(None, (first.high, item.high)), default=None)
        dimensions[name] = Dimension(name, max(first.low, item.low), high)
    conditions = sorted({_renamed(condition, ties) for condition in signature.sizes.conditions})
    sizes = Sizes(tuple(dimensions.values()), tuple(conditions))
    return replace(signature, inputs=respelled(signature.inputs), outputs=respelled(signature.outputs), sizes=sizes)


def _with_shapes(
    specs: Sequence[TensorSpec], tensors: Sequence[torch.Tensor], names: Mapping[str, str]
) -> tuple[TensorSpec, ...]:
    shapes = [[size_of(size) for size in tensor.shape] for tensor in tensors]
    return tuple(
        replace(spec, shape=tuple(size if isinstance(size, int) else _renamed(size.text, names) for size in shape))
        for spec, shape in zip(specs, shapes, strict=True)
    )


def _sizes(graph: Graph, environment: Any, symbols: Mapping[Any, str], before: Sizes) -> Sizes:
    lows = {dimension.name: dimension.low for dimension in before.dimensions}
    ranges = {symbol: environment.var_to_range[symbol] for symbol in symbols}
    # Tracing takes every size to be 2 or more. Whether 1 is right too is for verification to find out.
    dimensions = tuple(
        Dimension(
            name,
            low=int(ranges[symbol].lower) if ranges[symbol].lower > 2 else max(1, lows.get(name, 1)),
            high=int(ranges[symbol].upper) if ranges[symbol].upper < _UNBOUNDED else None,
        )
        for symbol, name in symbols.items()
    )
    asserted = (item for items in environment.deferred_runtime_asserts.values() for item in items)
    facts = (environment.replace(item.expr) for item in (*environment.guards, *asserted))
    open_facts = (
        text_of(fact)
        for fact in facts
        if fact.free_symbols and fact.free_symbols <= ranges.keys() and not bound_sympy(fact, ranges).lower
    )
    divisors = (f"{text_of(item)} != 0" for item in _divisors(graph) if item.free_symbols <= ranges.keys())
    names = {symbol.name: name for symbol, name in symbols.items()}
    return Sizes(dimensions, tuple(sorted({_renamed(text, names) for text in (*open_facts, *divisors)})))


def _divisors(graph: Graph) -> set[Any]:
    """Finds the sizes that the program divides others by, and that may be 0. The processor would trap on that."""
    formulas = {formula for node in graph.nodes for formula in formulas_in((node.args, node.kwargs))}
    divisions = (item for formula in formulas for item in formula.symbolic.node.expr.atoms(FloorDiv, Mod, PythonMod))
    return {division.args[1] for division in divisions if not division.args[1].is_nonzero}


def _renamed(formula: str, names: Mapping[str, str]) -> str:
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), formula)
