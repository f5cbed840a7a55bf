"""Splits a graph into the program and the constant tensors, which are computed at build time.

Everything that is derived from weights becomes a weight itself, so the program never depends on their values.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from runner.errors import UsageError
from runner.graph.evaluate import ancestors, evaluate
from runner.graph.nodes import ASSERTION, aten, is_constant, is_tensor, numel, operand, value
from runner.graph.ops import blocks, panels

# These ops are cheaper to run than their results are to store.
_GENERATED = {aten.expand.default, aten.full.default, aten.scalar_tensor.default}
_PACKS = (panels.pack, blocks.pack, blocks.pack_scales)


@dataclass(frozen=True)
class Constant:
    """Describes a tensor of the weights file. It is computed on request, so that only one is in memory at a time."""

    node: Node
    weights: Mapping[str, torch.Tensor]

    def compute(self) -> torch.Tensor:
        try:
            return evaluate([self.node], self.weights)[0]
        except OverflowError as error:
            names = [node.name for node in ancestors([self.node]) if node.op == "placeholder"]
            sources = ", ".join(f"`{re.sub('^[pbc]_(model_)?', '', name)}`" for name in names[:4]) or "literals"
            wider = "bfloat16 or float32" if value(self.node).dtype == torch.float16 else "float32"
            raise UsageError(f"A weight that comes from {sources} {error}.\nUse --dtype {wider}.") from error


def split(graph: Graph, weights: Mapping[str, torch.Tensor]) -> tuple[Graph, dict[str, Constant]]:
    """Returns the program and its constants by name. The program reads each one through a `get_attr` node."""
    program = Graph()
    constants: dict[str, Constant] = {}

    @functools.cache
    def translate(node: Node) -> Node:
        if not is_tensor(node) or not is_constant(node) or _is_generated(node) or _is_second_view(node):
            return program.node_copy(node, translate)
        if numel(node):
            copy = program.create_node("get_attr", node.name, name=node.name)
            constants[copy.name] = Constant(node, weights)
        else:
            empty = node.meta["val"]
            copy = program.call_function(aten.empty.memory_format, (list(empty.shape),), {"dtype": empty.dtype})
        copy.meta["val"] = node.meta["val"]
        return copy

    for node in graph.nodes:
        if node.op == "output" or node.target is ASSERTION or not is_constant(node):
            translate(node)
    return program, constants


def _is_generated(node: Node) -> bool:
    """Returns whether the program computes this constant itself, instead of reading it from the weights file.

    A `full` of uint8 is stored, because IREE folds it into a literal of signed bytes and then rejects that literal.
    """
    return node.target in _GENERATED and (node.target is not aten.full.default or value(node).dtype != torch.uint8)


def _is_second_view(node: Node) -> bool:
    """Returns whether the node is a reshape of a constant that the program reads anyway.

    A packed weight counts even if this graph reads it in no other way, since another function of the program may.
    """
    if node.target is not aten.reshape.default:
        return False
    return operand(node).target in _PACKS or not all(map(is_constant, operand(node).users))
