"""Decides how each tensor of a model's state gets its new value.

If the model only overwrites parts of it, and nothing else needs its old value, the program writes into it in place. A
call's cost then does not depend on its size. Any other new value is returned, and the host keeps it for the next call.
"""

from __future__ import annotations

from collections.abc import Container, Mapping

import torch
from torch.fx import Graph, Node

from runner.graph.edit import emit
from runner.graph.evaluate import outputs_of
from runner.graph.nodes import aten, is_constant, numel, operand, sole_user
from runner.graph.passes import scatters
from runner.graph.views import VIEW_OPS

Links = Mapping[int, int | None]
"""This maps the position of each output that is state to that of the input which holds its old value, if one does."""


def written_in_place(new: torch.Tensor) -> torch.Tensor:
    """Marks a state's new value that is already in the memory of the old one. The program does not return it."""
    return new


def writes_in_place(graph: Graph, links: Links) -> dict[int, list[Node]]:
    """Returns the scatters that lead from the old value to the new one, for each output that is only such a chain."""
    inputs, outputs = [node for node in graph.find_nodes(op="placeholder") if not is_constant(node)], outputs_of(graph)
    chains = {}
    for position, source in links.items():
        chain, node = list[Node](), outputs[position]
        while (old := _destination(node)) and sole_user(old) and node.args.count(old) == 1:
            chain, node = [node, *chain], old
        # If the caller got this tensor too, or a view of it, later calls would change that result.
        is_private = [*map(_base_of, outputs)].count(outputs[position]) == 1
        if source is not None and node is inputs[source] and is_private:
            chains[position] = chain
    return chains


def mark(graph: Graph, links: Links, in_place: Container[int]) -> None:
    """Marks the outputs that are written in place, and gives each of the other state outputs memory of its own."""
    outputs = outputs_of(graph)
    with graph.inserting_before(graph.output_node()):
        for n in links:
            outputs[n] = emit(written_in_place, outputs[n]) if n in in_place else scatters.private_copy(outputs[n])
    graph.output_node().args = (tuple(outputs),)


def _destination(node: Node) -> Node | None:
    """Returns the tensor that an op overwrites a part of. IREE would drop a scatter that overwrites all of it."""
    if getattr(node.target, "is_in_place", False):
        return operand(node, -1)
    if node.target in (aten.slice_scatter.default, aten.select_scatter.default):
        return None if numel(operand(node, 1)) == numel(node) else operand(node)
    return operand(node) if node.target in scatters.SCATTERS else None


def _base_of(node: Node) -> Node:
    return _base_of(operand(node)) if node.target in VIEW_OPS else node
