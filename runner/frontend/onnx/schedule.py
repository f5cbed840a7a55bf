"""Lists the nodes of an ONNX graph that need to run, in order."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnx import GraphProto, NodeProto, helper

OWN_DOMAIN = "tankrun"

_FUSED_PAIRS = {("MatMul", "Add"), ("ReduceSum", "Log")}


@dataclass(frozen=True)
class ScheduledNode:
    node: NodeProto
    last_reads: frozenset[str]
    """Names the values that nothing needs after this node."""


def schedule(nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[ScheduledNode]:
    """Returns the nodes that the outputs depend on, with some pairs fused and some unused optional outputs dropped."""
    needed, steps = set(outputs), []
    for node in reversed(_with_pairs_fused(nodes, outputs)):
        if needed.isdisjoint(node.output):
            continue
        reads = set(names_read(node))
        steps.append(ScheduledNode(_without_dead_outputs(node, needed), frozenset(reads - needed)))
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


def _with_pairs_fused(nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[NodeProto]:
    """Fuses MatMul and Add, so that sibling linear layers can merge, and ReduceSum and Log, to keep their accuracy."""
    readers = collections.Counter([*outputs, *(name for node in nodes for name in names_read(node))])
    producers = {name: node for node in nodes for name in node.output if readers[name] == 1 and not node.domain}

    def fuse(node: NodeProto) -> NodeProto:
        for position, name in enumerate(node.input):
            first = producers.get(name)
            if first and not node.domain and not node.attribute and (first.op_type, node.op_type) in _FUSED_PAIRS:
                inputs = [*first.input, *node.input[:position], *node.input[position + 1 :]]
                op_type = first.op_type + node.op_type
                fused = helper.make_node(op_type, inputs, node.output, first.name, domain=OWN_DOMAIN)
                fused.attribute.extend(first.attribute)
                return fused
        return node

    return [fuse(node) for node in nodes]
