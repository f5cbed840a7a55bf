"""Joins several rewritten graphs into one program, whose functions share one copy of each weight."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Mapping

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from runner.graph.passes.constants import Constant


def identity_of(tensor: torch.Tensor) -> Hashable:
    """Returns a key that is equal for the same weight in different traces, whatever each of them calls it."""
    return tensor.data_ptr(), tensor.dtype, tuple(tensor.shape), tensor.stride()


def formula_of(node: Node, weights: Mapping[str, torch.Tensor]) -> Hashable:
    """Returns a key that is equal for constants which are computed in the same way from the same weights."""
    if not callable(node.target):
        return identity_of(weights[node.name])
    parts = map_arg((node.args, node.kwargs), lambda source: repr(formula_of(source, weights)))
    return hashlib.sha256(repr((node.target, parts)).encode()).hexdigest()


def link(functions: Mapping[str, tuple[Graph, Mapping[str, Constant]]]) -> dict[str, Constant]:
    """Returns the program's constants. It changes the graphs to refer to them, and gives their nodes distinct names."""
    names: dict[Hashable, str] = {}
    shared: dict[str, Constant] = {}
    for function, (graph, constants) in functions.items():
        for node in graph.nodes:
            if node.op == "get_attr":
                constant = constants[node.name]
                node.target = names.setdefault(formula_of(constant.node, constant.weights), f"{function}_{node.name}")
                shared.setdefault(node.target, constant)
            node.name = f"{function}_{node.name}"
    return shared
