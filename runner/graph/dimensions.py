"""Copies what tracing learned about a graph's dynamic sizes into the model's signature."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from runner.core.interface.signature import Signature, TensorSpec
from runner.core.interface.sizes import Dimension, Sizes, names_in
from runner.errors import UsageError
from runner.graph.evaluate import outputs_of
from runner.graph.host import is_found_size
from runner.graph.nodes import arguments, aten, is_tensor, shape, value
from runner.graph.sizes import Formula, Size, formulas_in, size_of, substituted, text_of

_UNBOUNDED = 2**31


def with_traced_sizes(signature: Signature, graph: Graph) -> Signature:
    """Returns the signature with the graph's sizes, bounds and conditions. Each dimension keeps its original name.

    Each time a graph is traced, more of its dimensions may turn out to be equal, or fixed.
    """
    placeholders = [node for node in graph.find_nodes(op="placeholder") if not is_found_size(node)]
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
    outputs = [*zip(signature.outputs, outputs_of(graph)[-len(signature.outputs) :], strict=True)]
    shapes = [_with_found_sizes(shape(node), graph, symbols) for _, node in outputs]
    return replace(
        signature,
        inputs=tuple(_with_shape(spec, shape(node), names) for spec, node in inputs),
        outputs=tuple(_with_shape(spec, own, names) for (spec, _), own in zip(outputs, shapes, strict=True)),
        sizes=_sizes(graph, declared[0][1].node.shape_env, symbols, signature.sizes) if declared else Sizes(),
    )


def symbols_in(graph: Graph) -> dict[str, Any]:
    """Returns each of the graph's dimensions by the trace's name for it, as one of PyTorch's symbolic numbers."""
    sizes = [size for node in graph.find_nodes(op="placeholder") for size in formulas_in(shape(node))]
    return {
        symbol.name: size.symbolic.node.shape_env.create_symintnode(symbol, hint=int(hints[symbol]))
        for size in sizes
        for hints in [size.symbolic.node.shape_env.backed_var_to_val]
        for symbol in size.symbolic.node.expr.free_symbols
    }


def may_have_small_sizes(graph: Graph) -> bool:
    """Tells whether the graph was traced without PyTorch's usual assumption that every dimension is at least 2."""
    inputs = filter(is_tensor, graph.find_nodes(op="placeholder"))
    sizes = (size.symbolic.node for node in inputs for size in formulas_in(shape(node)))
    return any(size.shape_env.var_to_range[symbol].lower < 2 for size in sizes for symbol in size.expr.free_symbols)


def admits(graph: Graph, shapes: Sequence[Sequence[int]]) -> bool:
    """Tells whether a trace holds for these shapes of its last inputs. A size of 0 is left for verification."""
    placeholders = graph.find_nodes(op="placeholder")
    stated = {node.name: substituted(shape(node), repr) for node in placeholders[len(placeholders) - len(shapes) :]}
    if not (symbols := symbols_in(graph)):
        return True
    ranges = next(iter(symbols.values())).node.shape_env.var_to_range
    try:
        values = constraints(graph, symbols, symbols, symbols).bind(stated, shapes)  # type: ignore[arg-type]
    except UsageError:
        return False
    return all(not size or size >= ranges[symbols[name].node.expr].lower for name, size in values.items())


def constraints(graph: Graph, symbols: Mapping[str, Any], known: Collection[str], new: Collection[str]) -> Sizes:
    """Returns the bounds of the `new` dimensions, and the conditions on them that involve only `known` ones."""
    if not new:
        return Sizes()
    named = {symbols[name].node.expr: name for name in sorted(known)}
    environment = symbols[min(new)].node.shape_env
    sizes = _sizes(graph, environment, named, Sizes())
    # Whether an input's dimension may be below 2 is for verification to say. A size that is found has its true bound.
    found = {size.text for node in graph.nodes if is_found_size(node) for size in formulas_in(shape(node))}
    lows = {name: int(environment.var_to_range[symbol].lower) if name in found else 0 for symbol, name in named.items()}
    return Sizes(
        tuple(replace(item, low=lows[item.name]) for item in sizes.dimensions if item.name in new),
        tuple(item for item in sizes.conditions if not names_in(item).isdisjoint(new)),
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


def _with_found_sizes(sizes: Sequence[Size], graph: Graph, known: Collection[Any]) -> list[Size | str]:
    """Calls the sizes that depend on data `found0`, `found1` and so on."""
    lengths: list[Any] = [value(node).shape[0] for node in graph.find_nodes(op="placeholder") if is_found_size(node)]
    symbols = dict.fromkeys(length.node.expr for length in lengths if isinstance(length, torch.SymInt))
    found = [symbol for symbol in symbols if symbol.is_Symbol and symbol not in known]
    named = {symbol: sympy.Symbol(f"found{n}", integer=True) + 1 for n, symbol in enumerate(found)}
    return [size if isinstance(size, int) else text_of(size.symbolic.node.expr.subs(named)) for size in sizes]


def _with_shape(spec: TensorSpec, sizes: Sequence[Size | str], names: Mapping[str, str]) -> TensorSpec:
    return replace(spec, shape=tuple(size if isinstance(size, int) else _renamed(str(size), names) for size in sizes))


def _sizes(graph: Graph, environment: Any, symbols: Mapping[Any, str], before: Sizes) -> Sizes:
    lows = {dimension.name: dimension.low for dimension in before.dimensions}
    ranges = {symbol: environment.var_to_range[symbol] for symbol in symbols}
    # Tracing assumes that every size is at least 2. Verification finds out whether 1 works too.
    dimensions = tuple(
        Dimension(
            name,
            low=int(ranges[symbol].lower) if ranges[symbol].lower > 2 else lows.get(name, 1),
            high=int(ranges[symbol].upper) if ranges[symbol].upper < _UNBOUNDED else None,
        )
        for symbol, name in symbols.items()
    )
    asserted = (item for items in environment.deferred_runtime_asserts.values() for item in items)
    conditions = (environment.replace(item.expr) for item in (*environment.guards, *asserted))
    on_inputs = (item for item in conditions if item.free_symbols and item.free_symbols <= ranges.keys())
    # Each call is checked against the signature's bounds, so a condition that follows from those is left out.
    checked = {
        symbol: ranges[symbol] & ValueRanges(item.low if item.name in lows else 0, int_oo)
        for symbol, item in zip(symbols, dimensions, strict=True)
    }
    undecided = (text_of(item) for item in on_inputs if not bound_sympy(item, checked).lower)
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
