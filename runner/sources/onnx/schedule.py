"""The nodes of a graph that are worth running, in order."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnx import GraphProto, NodeProto, helper

OWN_DOMAIN = "tankrun"


@dataclass(frozen=True)
class Step:
    node: NodeProto
    last_reads: frozenset[str]
    """The values that nothing needs after this node."""


def schedule(nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[Step]:
    """Leaves out dead nodes, and dead optional outputs at the end of a node's list."""
    needed, steps = set(outputs), []
    for node in reversed(_with_biases_joined(nodes, outputs)):
        if needed.isdisjoint(node.output):
            continue
        reads = set(names_read(node))
        steps.append(Step(_without_dead_outputs(node, needed), frozenset(reads - needed)))
        needed |= reads
    return steps[::-1]


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def all_nodes(nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def names_read(node: NodeProto) -> Iterator[str]:
    """A subgraph may read any value around it, without listing it as an input."""
    for inner in all_nodes([node]):
        yield from filter(None, inner.input)
        yield from (output.name for graph in subgraphs(inner) for output in graph.output)


def _without_dead_outputs(node: NodeProto, needed: set[str]) -> NodeProto:
    """Only where the extra results cost a slower translation, and their number means nothing else."""
    if node.op_type not in ("MaxPool", "LayerNormalization") or not needed.isdisjoint(node.output[1:]):
        return node
    trimmed = NodeProto()
    trimmed.CopyFrom(node)
    del trimmed.output[1:]
    return trimmed


def _with_biases_joined(nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[NodeProto]:
    """Exporters spell a linear layer as MatMul and Add. Only whole does it merge with its siblings."""
    readers = collections.Counter([*outputs, *(name for node in nodes for name in names_read(node))])
    products = {node.output[0]: node for node in nodes if _is(node, "MatMul") and readers[node.output[0]] == 1}

    def join(node: NodeProto) -> NodeProto:
        if _is(node, "Add") and not node.attribute:
            for product, bias in (node.input, node.input[::-1]):
                if product in products:
                    inputs = [*products[product].input, bias]
                    return helper.make_node("MatMulAdd", inputs, node.output, products[product].name, domain=OWN_DOMAIN)
        return node

    return [join(node) for node in nodes]


def _is(node: NodeProto, op_type: str) -> bool:
    return node.op_type == op_type and not node.domain
