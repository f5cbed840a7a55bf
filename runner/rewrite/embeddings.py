"""How tables of embeddings are stored."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from runner.graph.edit import apply, cast, emit, emit_beside, reshape
from runner.graph.nodes import aten, is_constant, is_float32, numel, operand, shape
from runner.ops import panels


def store_in(graph: Graph, storage: torch.dtype) -> None:
    def narrowed(node: Node) -> Node | None:
        if not is_constant(table := operand(node)) or not is_float32(table) or is_constant(node):
            return None
        return cast(emit(aten.embedding.default, cast(table, storage), operand(node, 1)), torch.float32)

    if storage != torch.float32:
        apply(graph, {aten.embedding.default}, narrowed)


def share_tables(graph: Graph) -> None:
    """A language model's table is often its last layer's weight too. Only the packed copy is kept."""
    apply(graph, {aten.embedding.default}, _from_panels)


def _from_panels(node: Node) -> Node | None:
    table, ids = operand(node, 0), operand(node, 1)
    packs = (user for view in table.users for user in view.users if view.target is aten.reshape.default)
    pack = next((user for user in packs if user.target is panels.pack and user.args[1] == torch.float32), None)
    if pack is None or shape(pack)[2] != shape(table)[1]:
        return None
    packed = emit(panels.pack, reshape(table, (1, *shape(table))), torch.float32)  # Merged with its twin later.
    ids, depth = reshape(cast(ids, torch.int64), (numel(ids), 1)), shape(table)[1]
    panel = emit(aten.div.Tensor_mode, ids, panels.PANEL, rounding_mode="trunc")
    starts = emit(aten.add.Tensor, ids, emit(aten.mul.Tensor, panel, (depth - 1) * panels.PANEL))
    steps = emit_beside(node, aten.arange.start_step, 0, depth * panels.PANEL, panels.PANEL)
    addresses = emit(aten.add.Tensor, starts, steps)
    return reshape(emit(aten.index.Tensor, reshape(packed, (numel(packed),)), [addresses]), shape(node))
