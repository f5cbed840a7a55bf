"""Stores embedding tables in the weights' dtype. A table that is tied to a linear layer is stored only packed."""

from __future__ import annotations

from collections.abc import Container
from functools import partial

import torch
from torch.fx import Graph, Node

from runner.graph.edit import apply, cast, emit, emit_beside, reshape
from runner.graph.nodes import aten, is_constant, is_float32, numel, operand, shape
from runner.graph.ops import panels
from runner.graph.ops.panels import Packing
from runner.graph.sizes import fixed


def store_tables(graph: Graph, packing: Packing, tied: Container[str]) -> None:
    """`tied` names the tables whose linear layers are in another function of the program."""
    apply(graph, {aten.embedding.default}, partial(_stored, packing=packing, tied=tied))


def _stored(node: Node, packing: Packing, tied: Container[str]) -> Node | None:
    table = operand(node)
    if not is_constant(table) or not is_float32(table) or is_constant(node) or packing.is_tf32:
        return None
    packs = (user for view in table.users for user in view.users if view.target is aten.reshape.default)
    K = fixed(shape(table)[1])
    if table.name in tied or any(user.target is panels.pack and shape(operand(user))[2] == K for user in packs):
        return cast(_from_panels(node, packing.for_runs_of(K)), torch.float32)
    if packing.storage == torch.float32:
        return None
    stored = emit(panels.narrowed, table, packing.storage)
    return cast(emit(aten.embedding.default, stored, operand(node, 1)), torch.float32)


def _from_panels(node: Node, packing: Packing) -> Node:
    table, ids, width = operand(node, 0), operand(node, 1), packing.width
    packed = emit(panels.pack, reshape(table, (1, *shape(table))), packing)  # It is later merged with the layer's.
    if width == 1:
        return emit(aten.embedding.default, reshape(packed, shape(table)), ids)
    ids, K = reshape(cast(ids, torch.int64), (numel(ids), 1)), shape(table)[1]
    panel = emit(aten.div.Tensor_mode, ids, width, rounding_mode="trunc")
    depth, columns = packing.depth, emit_beside(node, aten.arange.start_step, 0, K)
    starts = emit(aten.add.Tensor, emit(aten.mul.Tensor, ids, depth), emit(aten.mul.Tensor, panel, (K - depth) * width))
    steps = emit(
        aten.mul.Tensor, emit(aten.div.Tensor_mode, columns, depth, rounding_mode="trunc"), (width - 1) * depth
    )
    addresses = emit(aten.add.Tensor, starts, emit(aten.add.Tensor, columns, steps))
    return reshape(emit(aten.index.Tensor, reshape(packed, (numel(packed),)), [addresses]), shape(node))
