"""Splits a functional graph into a core that is compiled, and the views that PyTorch then takes of its results.

Code after a graph break may rely on a result being a view of an input, or on its strides.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from runner.graph.nodes import aten, is_tensor, operand, value

_SELECTIONS = {
    aten.reshape.default,
    aten.slice.Tensor,
    aten.select.int,
    aten.expand.default,
    aten.unsqueeze.default,
    aten.permute.default,
}


@dataclass(frozen=True)
class Core:
    module: GraphModule
    """The module takes the graph's inputs and returns dense tensors."""
    inputs: Sequence[Any]
    """The inputs are kept as they were traced, which is as fake tensors and symbolic numbers."""


def split(module: GraphModule) -> tuple[Core, GraphModule]:
    """Returns the core, and a tail that computes the outputs from the graph's inputs and then the core's results."""
    graph, tail = module.graph, Graph()
    inputs = graph.find_nodes(op="placeholder")
    in_tail, results = {node: tail.node_copy(node) for node in inputs}, list[Node]()
    first_call = tail.call_function(tuple)

    def translate(node: Node) -> Node:
        if node not in in_tail and (_is_view(node) or not is_tensor(node)):
            in_tail[node] = tail.node_copy(node, translate)
        elif node not in in_tail:
            with tail.inserting_before(first_call):
                dense = tail.placeholder(f"result{len(results)}")
            order = memory_order(value(node))
            in_tail[node] = tail.call_function(aten.permute.default, (dense, inverse(order)))
            with graph.inserting_before(graph.output_node()):
                results.append(graph.call_function(aten.permute.default, (node, order)))
        return in_tail[node]

    tail.output(map_arg(graph.output_node().args[0], translate))
    tail.erase_node(first_call)
    graph.output_node().args = (tuple(results),)
    for node in graph.nodes:
        node.target = _PORTABLE_OPS.get(node.target, node.target)
    module.recompile()
    return Core(module, [node.meta.get("val") for node in inputs]), GraphModule(module, tail)


def lookups(core: Core) -> dict[int, list[int]]:
    """Finds the inputs that serve only as embedding tables, and for each the inputs that hold all of its indices."""
    inputs, tables = core.module.graph.find_nodes(op="placeholder"), {}
    for position, table in enumerate(inputs):
        if table.users and all(user.target is aten.embedding.default for user in table.users):
            sources = [_base_of(operand(user, 1)) for user in table.users]
            if table not in sources and all(source in inputs for source in sources):
                tables[position] = [inputs.index(source) for source in sources]
    return tables


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Returns the axes from the outermost in memory to the innermost, or in their own order if one is broadcast."""
    strides = [stride.node.hint if isinstance(stride, torch.SymInt) else stride for stride in tensor.stride()]
    axes = list(range(tensor.dim()))
    return axes if 0 in strides else sorted(axes, key=lambda axis: -strides[axis])


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _is_view(node: Node) -> bool:
    return getattr((operand(node) if node.target is operator.getitem else node).target, "is_view", False)


def _base_of(node: Node) -> Node:
    """Returns the tensor that a chain of reshapes and slices has taken its values from."""
    return _base_of(operand(node)) if node.target in _SELECTIONS else node


def _attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, dropout_p: float = 0, is_causal: bool = False, **rest: Any
) -> tuple[torch.Tensor]:
    rest |= {"dropout_p": dropout_p, "is_causal": is_causal, "enable_gqa": q.shape[1] != k.shape[1]}
    return (torch.nn.functional.scaled_dot_product_attention(q, k, v, **rest),)


def _group_norm(x: torch.Tensor, *rest: Any) -> Any:
    """Makes the input contiguous, as the op requires. A tensor that was contiguous when traced need not be so now."""
    return aten.native_group_norm.default(x.contiguous(), *rest)


# Tracing chose these ops for PyTorch's own kernels and strides. Their replacements assume neither.
_PORTABLE_OPS: dict[Any, Any] = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
    aten.native_group_norm.default: _group_norm,
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
}
