"""Marks a graph's linear layers and large embedding tables as quantized in blocks. The result simulates them."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch.fx import Node

from runner.core.interface.arrays import Array
from runner.graph import edit
from runner.graph.edit import emit
from runner.graph.evaluate import ancestors, evaluate
from runner.graph.linking import formula_of
from runner.graph.nodes import aten, is_constant, is_float32, numel, operand, shape, value
from runner.graph.ops import blocks
from runner.graph.passes import views
from runner.graph.passes.decompose import Decomposed
from runner.graph.quantization import scheme
from runner.graph.quantization.weight_rounding import QuantizedWeight, quantize
from runner.graph.sizes import fixed

STANDS_FOR = "stands_for"
"""Under this key, the node of some codes or scales has the name of the weight that they come from."""

# A table that no linear layer shares is read a row at a time, so only its size matters. A small one stays as it is.
_SMALLEST_TABLE, _TABLE_BITS = 2**20, 8


class BlockScheme:
    """Quantizes each weight once, however many graphs it is in."""

    def __init__(self, bits: int, *, rounds_inputs: bool) -> None:
        self._bits, self._rounds_inputs = bits, rounds_inputs
        self.weights: dict[tuple[Hashable, int], QuantizedWeight] = {}
        """Each weight is keyed by its formula and its number of bits."""
        self.bits_by_layer: Mapping[str, int | None] | None = None
        """If this is set, it overrides the bits of the layers that it names, and None keeps one in float32. An
        embedding table is then quantized only if it is tied to a quantized layer."""

    def for_layers(self, bits_by_layer: Mapping[str, int | None]) -> BlockScheme:
        """Returns a scheme with other bits for some layers, which shares the quantized weights with this one."""
        other = copy.copy(self)
        other.bits_by_layer = bits_by_layer
        return other

    def bits_of(self, layer: Node) -> int | None:
        return (self.bits_by_layer or {}).get(scheme.name_of(layer), self._bits)

    def quantize_layers(self, source: Decomposed, samples: Callable[[], Sequence[Array]] | None = None) -> None:
        """Quantizes the graph's linear layers, unless that was done, to suit what they get in a call with `samples`."""
        prepared, by_input = scheme.prepared(source), collections.defaultdict[tuple[Node, int], list[Node]](list)
        for layer in scheme.linear_layers_of(prepared.graph):
            if (bits := self.bits_of(layer)) and (
                formula_of(operand(layer, 1), source.weights),
                bits,
            ) not in self.weights:
                by_input[operand(layer), bits].append(layer)

        def quantize_siblings(layers: Sequence[Node], bits: int, x: torch.Tensor | None = None) -> None:
            nodes = {(formula_of(operand(layer, 1), source.weights), bits): operand(layer, 1) for layer in layers}
            if not (nodes := {key: node for key, node in nodes.items() if key not in self.weights}):
                return
            weights = evaluate([*nodes.values()], source.weights)
            whole = quantize(torch.cat(weights), bits, None if x is None else x.flatten(0, -2))
            codes, scales = (part.split([*map(len, weights)]) for part in (whole.codes, whole.scales))
            for key, own_codes, own_scales in zip(nodes, codes, scales, strict=True):
                self.weights[key] = QuantizedWeight(own_codes, own_scales, bits)

        if samples is None or not by_input:
            for (_, bits), layers in by_input.items():
                quantize_siblings(layers, bits)
            return
        probes = []
        for (x, bits), layers in by_input.items():  # Each input is used at once, so few are held at a time.
            with prepared.graph.inserting_before(layers[0]):
                probe = partial(quantize_siblings, layers, bits)
                probes.append(prepared.graph.create_node("call_function", probe, (x,), name="probe"))
        evaluate(probes, prepared.bind(samples()))

    def marked(self, source: Decomposed, *, rounds_inputs: bool = True) -> Decomposed:
        """Returns the marked graph. Every graph that shares a weight with it must have been quantized already."""
        graph, weights, nodes = scheme.prepared(source).graph, dict(source.weights), dict[Hashable, list[Node]]()
        layers = {layer: bits for layer in scheme.linear_layers_of(graph) if (bits := self.bits_of(layer))}
        tied = {formula_of(operand(layer, 1), source.weights): bits for layer, bits in layers.items()}

        def parts_of(weight: Node, bits: int) -> tuple[Node | int, ...]:
            if (key := (formula_of(weight, source.weights), bits)) not in self.weights:
                self.weights[key] = quantize(evaluate([weight], source.weights)[0], bits)
            own = self.weights[key]
            if key not in nodes:
                nodes[key] = [as_weight(tensor, weight) for tensor in (own.codes, own.scales)]
            return *nodes[key], own.bits

        def as_weight(tensor: torch.Tensor, beside: Node) -> Node:
            with graph.inserting_before(next(iter(graph.nodes))):
                node = graph.placeholder(f"blocks{len(weights)}")
            node.meta.update(val=value(beside).new_empty(tensor.shape, dtype=tensor.dtype), constant=True)
            node.meta[STANDS_FOR] = next(own.name for own in ancestors([beside]) if not callable(own.target))
            weights[node.name] = tensor
            return node

        def mark_layer(layer: Node) -> None:
            layer.update_arg(0, emit(blocks.fake_quantize, operand(layer), rounds_inputs and self._rounds_inputs))
            layer.update_arg(1, emit(blocks.dequantize, *parts_of(operand(layer, 1), layers[layer])))

        def mark_lookup(node: Node) -> Node | None:
            table = operand(node)
            if not is_constant(table) or not is_float32(table) or is_constant(node):
                return None
            bits = tied.get(formula := formula_of(table, source.weights))
            if self.bits_by_layer is None:  # The layer that it is tied to may be in another graph.
                bits = self._bits if (formula, self._bits) in self.weights else None
                bits = bits or (_TABLE_BITS if fixed(numel(table)) >= _SMALLEST_TABLE else None)
            return emit(blocks.lookup, *parts_of(table, bits), operand(node, 1), shape(table)[1]) if bits else None

        for layer in layers:
            edit.replace(layer, mark_layer)
        edit.apply(graph, {aten.embedding.default}, mark_lookup)
        views.simplify(graph)
        return replace(source, graph=graph, weights=weights, is_prepared=True)


def mixed(source: Decomposed, chosen: scheme.Scheme, **settings: bool) -> Decomposed:
    """Marks each layer at its own precision. The settings are those of `scheme.marked`."""
    marked = scheme.marked(source, chosen, **settings)
    if not (in_int4 := {name for name, own in chosen.items() if own.data_type == "INT4"}):
        return marked
    names = map(scheme.name_of, scheme.linear_layers_of(marked.graph))
    bits = {name: 4 if name in in_int4 else None for name in names}
    return BlockScheme(4, rounds_inputs=True).for_layers(bits).marked(marked)
