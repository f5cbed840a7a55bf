"""Rewrites a 16-bit model to compute in float32, and to round only its outputs."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from runner.graph.edit import cast
from runner.graph.evaluate import outputs_of
from runner.graph.nodes import value

SIXTEEN_BIT = (torch.float16, torch.bfloat16)


def widen(graph: Graph) -> None:
    dtypes = [value(node).dtype for node in outputs_of(graph)]
    calls = [node for node in graph.nodes if node.op == "call_function"]
    for placeholder in graph.find_nodes(op="placeholder"):
        if value(placeholder).dtype in SIXTEEN_BIT and (users := sorted(placeholder.users)):
            with graph.inserting_before(users[0]):
                wide = cast(placeholder, torch.float32)
            for user in users:
                user.replace_input_with(placeholder, wide)
    for node in calls:
        _widen_call(node)
    with graph.inserting_before(graph.output_node()):
        graph.output_node().args = (tuple(map(cast, outputs_of(graph), dtypes)),)


def _widen_call(node: Node) -> None:
    def widened(argument: Any) -> Any:
        if isinstance(argument, torch.Tensor) and argument.dtype in SIXTEEN_BIT:
            return argument.float()
        return torch.float32 if isinstance(argument, torch.dtype) and argument in SIXTEEN_BIT else argument

    node.args, node.kwargs = map_aggregate((node.args, node.kwargs), widened)
    node.meta["val"] = map_aggregate(node.meta["val"], widened)
    node.meta.pop("tensor_meta", None)
