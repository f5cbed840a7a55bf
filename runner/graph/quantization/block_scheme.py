"""Marks a graph's linear layers and large embedding tables as quantized in blocks. The result simulates them."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch.fx import Graph, Node

from runner.core.interface.arrays import Array
from runner.graph import edit
from runner.graph.edit import emit
from runner.graph.evaluate import evaluate
from runner.graph.linking import formula_of
from runner.graph.nodes import aten, is_constant, is_float32, numel, operand, shape, value
from runner.graph.ops import blocks, linear
from runner.graph.passes import views
from runner.graph.passes.decompose import Decomposed
from runner.graph.quantization import scheme
from runner.graph.quantization.weight_rounding import QuantizedWeight, quantize
from runner.graph.sizes import fixed

# A table that no linear layer shares is read a row at a time, so only its size matters. A small one stays as it is.
_SMALLEST_TABLE, _TABLE_BITS = 2**20, 8


class BlockScheme:
    """Quantizes each weight once, however many graphs it is in."""

    def __init__(self, bits: int, *, rounds_inputs: bool) -> None:
        self._bits, self._rounds_inputs = bits, rounds_inputs
        self.weights: dict[Hashable, QuantizedWeight] = {}

    def quantize_layers(self, source: Decomposed, samples: Sequence[Array] | None = None) -> None:
        """Quantizes the weights of the graph's linear layers, to suit what they get in a call with `samples`."""
        prepared, by_input = scheme.prepared(source), collections.defaultdict[Node, list[Node]](list)
        for layer in layers_of(prepared.graph):
            by_input[operand(layer)].append(layer)

        def quantize_siblings(layers: Sequence[Node], x: torch.Tensor | None = None) -> None:
            nodes = {formula_of(operand(layer, 1), source.weights): operand(layer, 1) for layer in layers}
            if not (nodes := {key: node for key, node in nodes.items() if key not in self.weights}):
                return
            weights = evaluate([*nodes.values()], source.weights)
            whole = quantize(torch.cat(weights), self._bits, None if x is None else x.flatten(0, -2))
            codes, scales = (part.split([*map(len, weights)]) for part in (whole.codes, whole.scales))
            for key, own_codes, own_scales in zip(nodes, codes, scales, strict=True):
                self.weights[key] = QuantizedWeight(own_codes, own_scales, self._bits)

        if samples is None:
            for layers in by_input.values():
                quantize_siblings(layers)
            return
        probes = []
        for x, layers in by_input.items():  # Each input is used as soon as it is computed, so few are held at once.
            with prepared.graph.inserting_before(layers[0]):
                probes.append(
                    prepared.graph.create_node("call_function", partial(quantize_siblings, layers), (x,), name="probe")
                )
        evaluate(probes, prepared.bind(samples))

    def marked(self, source: Decomposed, *, rounds_inputs: bool = True) -> Decomposed:
        """Returns the marked graph. Every graph that shares a weight with it must have been quantized already."""
        graph, weights, nodes = scheme.prepared(source).graph, dict(source.weights), dict[Hashable, list[Node]]()

        def parts_of(weight: Node, bits: int) -> tuple[Node | int, ...]:
            if (key := formula_of(weight, source.weights)) not in self.weights:
                self.weights[key] = quantize(evaluate([weight], source.weights)[0], bits)
            own = self.weights[key]
            if key not in nodes:
                nodes[key] = [as_weight(tensor, weight) for tensor in (own.codes, own.scales)]
            return *nodes[key], own.bits

        def as_weight(tensor: torch.Tensor, beside: Node) -> Node:
            with graph.inserting_before(next(iter(graph.nodes))):
                node = graph.placeholder(f"blocks{len(weights)}")
            node.meta.update(val=value(beside).new_empty(tensor.shape, dtype=tensor.dtype), constant=True)
            weights[node.name] = tensor
            return node

        def mark_layer(layer: Node) -> None:
            layer.update_arg(0, emit(blocks.fake_quantize, operand(layer), rounds_inputs and self._rounds_inputs))
            layer.update_arg(1, emit(blocks.dequantize, *parts_of(operand(layer, 1), self._bits)))

        def mark_lookup(node: Node) -> Node | None:
            table = operand(node)
            if not is_constant(table) or not is_float32(table) or is_constant(node):
                return None
            if formula_of(table, source.weights) not in self.weights and fixed(numel(table)) < _SMALLEST_TABLE:
                return None
            return emit(blocks.lookup, *parts_of(table, _TABLE_BITS), operand(node, 1), shape(table)[1])

        for layer in layers_of(graph):
            edit.replace(layer, mark_layer)
        edit.apply(graph, {aten.embedding.default}, mark_lookup)
        views.simplify(graph)
        return replace(source, graph=graph, weights=weights)


def layers_of(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.target is aten.linear.default and linear.is_supported(node)]
