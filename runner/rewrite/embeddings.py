"""A language model's table of embeddings is often its last layer's weight too. Only the packed copy is kept."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from runner.graph.edit import apply, cast, emit, reshape
from runner.graph.nodes import aten, operand, shape
from runner.ops import panels


def share_tables(graph: Graph) -> None:
    apply(graph, {aten.embedding.default}, _from_panels)


def _from_panels(node: Node) -> Node | None:
    table, ids = operand(node, 0), operand(node, 1)
    packs = (user for view in table.users for user in view.users if view.target is aten.reshape.default)
    pack = next((user for user in packs if user.target is panels.pack and user.args[1] == torch.float32), None)
    if pack is None or shape(pack)[2] != shape(table)[1]:
        return None
    packed = emit(panels.pack, reshape(table, (1, *shape(table))), torch.float32)  # Merged with its twin later.
    ids = cast(ids, torch.int64)
    panel = emit(aten.div.Tensor_mode, ids, panels.PANEL, rounding_mode="trunc")
    lane = emit(aten.sub.Tensor, ids, emit(aten.mul.Tensor, panel, panels.PANEL))
    return emit(aten.index.Tensor, packed, [emit(aten.mul.Tensor, ids, 0), panel, None, lane])
