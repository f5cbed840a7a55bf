"""Stores in bfloat16 the activations that the CPU's kernels multiply in that type.

A kernel rounds its result as it stores it, so that usually costs no dispatch. A tensor that is only added or
normalised, such as a transformer's residual stream, stays in float32.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.fx import Graph, Node

from runner.graph.edit import cast, emit, prune, replace
from runner.graph.nodes import aten, is_float32, operand, value
from runner.graph.ops.attention import Attention, Bfloat16Attention
from runner.graph.ops.convolution import Convolution
from runner.graph.ops.depthwise import Depthwise
from runner.graph.ops.elementwise import Elementwise
from runner.graph.ops.integer import IntegerProduct
from runner.graph.ops.linear import Linear
from runner.graph.ops.normalization import LayerNorm
from runner.graph.ops.planes import InterleavePlanes
from runner.graph.ops.pooling import MaxPool
from runner.graph.ops.quantized import Quantize, QuantizedOp
from runner.graph.ops.winograd import WinogradInput, WinogradOutput
from runner.graph.passes.views import before_reshapes
from runner.graph.views import VIEW_OPS

# These kernels take either type in any buffer of activations.
_KERNELS = (
    Linear
    | Convolution
    | Attention
    | LayerNorm
    | Depthwise
    | MaxPool
    | Elementwise
    | WinogradInput
    | WinogradOutput
    | InterleavePlanes
)
_BOUND_BY_MEMORY = Depthwise | MaxPool | WinogradInput
_MOVES = {*VIEW_OPS, aten.constant_pad_nd.default}


def between_kernels(graph: Graph) -> None:
    """Rewrites a model that is built in bfloat16 as a whole."""
    _narrow(graph, lambda attention: True, lambda kernel, reader: isinstance(reader.target, _BOUND_BY_MEMORY))


def around_narrow_layers(graph: Graph) -> None:
    """Rewrites a model of which only some layers are in bfloat16 or in int8.

    Attention multiplies in bfloat16 too if such layers compute its operands, since their errors are at least as large.
    """

    def follows_narrow_layers(attention: Node) -> bool:
        sources = {before_reshapes(operand(attention, n)) for n in range(3)}
        return all(isinstance(source.target, IntegerProduct) or _multiplies_pairs(source) for source in sources)

    def is_beside_pairs(kernel: Node, reader: Node) -> bool:
        if isinstance(reader.target, WinogradInput):
            return all(map(_multiplies_pairs, reader.users))
        return isinstance(reader.target, _BOUND_BY_MEMORY) and _multiplies_pairs(kernel)

    _narrow(graph, follows_narrow_layers, is_beside_pairs)


def _narrow(graph: Graph, is_narrow: Callable[[Node], bool], saves_traffic: Callable[[Node, Node], bool]) -> None:
    for node in reversed(graph.nodes):
        if isinstance(op := node.target, Attention) and is_narrow(node):
            node.target = Bfloat16Attention(**vars(op))
        writes_floats = isinstance(op, QuantizedOp) and not op.result
        if (isinstance(op, _KERNELS) or writes_floats) and is_float32(node):
            _write_narrow(node, saves_traffic)
    for node in filter(_multiplies_pairs, list(graph.nodes)):
        replace(node, _read_narrow)
    prune(graph)


def _multiplies_pairs(node: Node) -> bool:
    return isinstance(op := node.target, Linear | Convolution) and op.packing.depth == 2


def _rounded_operands(reader: Node) -> tuple[object, ...]:
    """Returns the operands that a kernel rounds to bfloat16 anyway."""
    return reader.args[: 3 if isinstance(reader.target, Bfloat16Attention) else _multiplies_pairs(reader)]


def _write_narrow(kernel: Node, saves_traffic: Callable[[Node, Node], bool]) -> None:
    """Rounds a kernel's result if only kernels read it, directly or after moves, and one of them gains by that."""
    moved = [kernel]
    for node in moved:
        moved += [user for user in node.users if _only_moves(user)]
    readers = [user for node in moved for user in node.users if user not in moved]
    is_wanted = any(source in moved for reader in readers for source in _rounded_operands(reader))
    is_wanted |= any(reader.args[0] in moved and saves_traffic(kernel, reader) for reader in readers if reader.args)
    if is_wanted and all(isinstance(reader.target, _KERNELS | QuantizedOp | Quantize) for reader in readers):
        for node in moved:
            node.meta["val"] = value(node).to(torch.bfloat16)
            node.meta.pop("tensor_meta", None)


def _only_moves(node: Node) -> bool:
    return node.target in _MOVES and (node.target in VIEW_OPS or not any(node.args[2:]))


def _read_narrow(kernel: Node) -> None:
    kernel.update_arg(0, _narrowed(operand(kernel)))


def _narrowed(x: Node) -> Node:
    """Emits a cast before any moves, which leaves them half as much to copy and lets IREE fuse it with its source."""
    if is_float32(x) and _only_moves(x) and x.target not in (aten.slice.Tensor, aten.select.int):
        return emit(x.target, _narrowed(operand(x)), *x.args[1:], **x.kwargs)  # type: ignore[arg-type]
    return cast(x, torch.bfloat16)
