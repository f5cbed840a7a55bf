"""Lists the nodes of an ONNX graph that need to run, in order."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnx import GraphProto, NodeProto, TensorProto

from runner.frontend.onnx import fusions


@dataclass(frozen=True)
class ScheduledNode:
    node: NodeProto
    last_reads: frozenset[str]
    """Names the values that nothing needs after this node."""


def schedule(nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[ScheduledNode]:
    """Returns the nodes that the outputs depend on, with some runs fused and some unused optional outputs dropped."""
    readers = collections.Counter([*outputs, *(name for node in nodes for name in names_read(node))])
    needed, steps = set(outputs), []
    for node in reversed(fusions.fused(nodes, {name for name, count in readers.items() if count == 1})):
        if needed.isdisjoint(node.output):
            continue
        reads = set(names_read(node))
        steps.append(ScheduledNode(_without_dead_outputs(node, needed), frozenset(reads - needed)))
        needed |= reads
    return steps[::-1]


def separate_stored(graph: GraphProto) -> tuple[list[NodeProto], dict[str, TensorProto]]:
    """Returns the nodes that compute, and the stored tensors, which are the initializers and the Constant nodes."""
    nodes, stored = [], {item.name: item for item in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and [item.name for item in node.attribute] == ["value"]:
            stored[node.output[0]] = node.attribute[0].t
        else:
            nodes.append(node)
    return nodes, stored


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def all_nodes(nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def names_read(node: NodeProto) -> Iterator[str]:
    """Yields the names that a node reads. That includes its subgraphs' reads, which it does not list as inputs."""
    for inner in all_nodes([node]):
        yield from filter(None, inner.input)
        yield from (output.name for graph in subgraphs(inner) for output in graph.output)


def _without_dead_outputs(node: NodeProto, needed: set[str]) -> NodeProto:
    """Drops unused extra outputs, for the ops where they slow the translation and their number changes nothing else."""
    if node.op_type not in ("MaxPool", "LayerNormalization") or not needed.isdisjoint(node.output[1:]):
        return node
    trimmed = NodeProto()
    trimmed.CopyFrom(node)
    del trimmed.output[1:]
    return trimmed
