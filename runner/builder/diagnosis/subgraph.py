"""Cuts some of a graph's ops out as a model of their own.

Only the values that the rest of the graph needs become a subgraph's outputs. Exposing every intermediate value would
keep ops from fusing, and so hide the faults that fusion causes.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch.fx import Graph, Node

from runner.core.interface.arrays import Array, to_numpy
from runner.core.interface.dtypes import DTYPES, name_of
from runner.graph.evaluate import ancestors, evaluate
from runner.graph.nodes import ASSERTION, aten, is_constant, is_tensor, shape, value
from runner.graph.passes.decompose import Decomposed
from runner.graph.sizes import formulas_in


@dataclass(frozen=True)
class Subgraph:
    decomposed: Decomposed
    inputs: dict[str, Array]
    """The inputs come from PyTorch's run of the whole graph, so that no earlier error is carried in."""
    outputs: dict[str, Array]


def ops_of(graph: Graph) -> tuple[Node, ...]:
    """Returns the ops that run in each call. A `getitem` of an op's results counts as part of that op."""
    calls = (node for node in graph.nodes if node.op == "call_function" and not is_constant(node))
    return tuple(node for node in calls if node.target not in (operator.getitem, ASSERTION))


def cut(whole: Decomposed, ops: Collection[Node], inputs: Sequence[Array]) -> Subgraph | None:
    """Returns the subgraph of `ops`, or None if PyTorch cannot run it or the cut crosses an unsupported dtype."""
    members = {*ops, *(user for op in ops for user in op.users if user.target is operator.getitem)}
    operands = {source for node in members for source in node.all_input_nodes} - members
    # Constants come along with all that they are computed from, because the rewrites look at that.
    constants = ancestors(filter(is_constant, operands))
    # Dynamic sizes are read off the model's inputs, so those stay even where no op uses them.
    sized_inputs = [node for node in whole.graph.find_nodes(op="placeholder") if formulas_in(shape(node))]
    input_nodes = sorted({*sized_inputs, *(node for node in operands if not is_constant(node))})
    output_nodes = [node for node in sorted(members) if is_tensor(node) and not members.issuperset(node.users)]
    if any(name_of(value(node).dtype) not in DTYPES for node in (*input_nodes, *output_nodes)):
        return None

    graph, copies = Graph(), dict[Node, Node]()
    for node in input_nodes:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta.update(val=value(node), constant=False)
    for node in (*constants, *sorted(members)):
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if node.target is aten.view.default:  # Whether a view is allowed depends on strides, which a cut loses.
            copies[node].target = aten.reshape.default
    graph.output(tuple(copies[node] for node in output_nodes))

    weights = {copies[node].name: whole.weights[node.name] for node in constants if node.name in whole.weights}
    decomposed = Decomposed(graph, weights)
    try:
        arrays = [to_numpy(tensor).copy() for tensor in evaluate(input_nodes, whole.bind(inputs))]
        return Subgraph(decomposed, _by_name(input_nodes, arrays), _by_name(output_nodes, decomposed.run(arrays)))
    except (RuntimeError, IndexError):
        return None


def _by_name(nodes: Sequence[Node], arrays: Sequence[Array]) -> dict[str, Array]:
    return {node.name: array for node, array in zip(nodes, arrays, strict=True)}
