"""Keeps images channels-last between convolutions.

Each fused convolution ends by permuting back to PyTorch's layout. This pass moves those permutes
down through the ops that work in any layout, until they meet the next convolution's and cancel.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from runner.graph.edit import emit, prune, replace, reshape, with_rank
from runner.graph.nodes import arguments, aten, is_constant, is_tensor, operand, shape
from runner.graph.ops.window import CHANNELS_FIRST, CHANNELS_LAST, channels_first, channels_last
from runner.graph.views import View


def sink_permutes(graph: Graph) -> None:
    for node in list(graph.nodes):
        if is_tensor(node) and node.users and any(map(_is_permuted, node.all_input_nodes)):
            replace(node, _sink)
    prune(graph)


def _is_permuted(node: Node) -> bool:
    return node.target is aten.permute.default and node.args[1] == list(CHANNELS_FIRST)


def _is_free_to_permute(node: Node) -> bool:
    view = View.dense(shape(node)).broadcast((1,) * (4 - len(shape(node))) + shape(node))
    return _is_permuted(node) or is_constant(node) or view.permute(CHANNELS_LAST).is_whole_buffer


def _unpermuted(node: Node) -> Node:
    if _is_permuted(node):
        return operand(node)
    return channels_last(with_rank(node, 4)) if shape(node) else node


def _sink(node: Node) -> Node | None:
    target: Any = node.target
    if not isinstance(target, torch._ops.OpOverload):
        return None
    named = arguments(node)
    if target is aten.mean.dim and named["dim"]:
        axes = [CHANNELS_FIRST[axis] for axis in named["dim"]]
        mean = emit(target, operand(operand(node)), axes, True, dtype=named["dtype"])
        return reshape(channels_first(mean), shape(node))
    if len(shape(node)) != 4:
        return None
    if torch.Tag.pointwise in target.tags and all(map(_is_free_to_permute, node.all_input_nodes)):
        args, kwargs = map_arg((node.args, node.kwargs), _unpermuted)
        return channels_first(emit(target, *args, **kwargs))
    if target is aten.cat.default and all(map(_is_free_to_permute, node.all_input_nodes)):
        return channels_first(emit(target, list(map(_unpermuted, named["tensors"])), CHANNELS_FIRST[named["dim"]]))
    if target is aten.constant_pad_nd.default and len(named["pad"]) == 4:
        return channels_first(emit(target, operand(operand(node)), [0, 0, *named["pad"]], named["value"]))
    return None
