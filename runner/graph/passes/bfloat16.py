"""Stores in bfloat16 the activations that the CPU's kernels multiply in that type.

A kernel rounds its result as it stores it, so that usually costs no dispatch. A tensor that is only added or
normalised, such as a transformer's residual stream, stays in float32.
"""

from __future__ import annotations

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
_MOVES = {*VIEW_OPS, aten.constant_pad_nd.default}


def between_kernels(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if isinstance(op := node.target, Attention):
            node.target = Bfloat16Attention(**vars(op))
        if isinstance(op, _KERNELS) and is_float32(node):
            _write_narrow(node)
    for node in filter(_multiplies_pairs, list(graph.nodes)):
        replace(node, _read_narrow)
    prune(graph)


def after_integer_layers(graph: Graph) -> None:
    """Lets attention multiply in bfloat16 if int8 layers compute its operands, whose errors are then far larger."""
    for node in graph.nodes:
        if isinstance(op := node.target, Attention):
            sources = {before_reshapes(operand(node, n)) for n in range(3)}
            if all(isinstance(source.target, IntegerProduct) for source in sources):
                node.target = Bfloat16Attention(**vars(op))
                for source in filter(is_float32, sources):
                    _write_narrow(source)


def _multiplies_pairs(node: Node) -> bool:
    return isinstance(op := node.target, Linear | Convolution) and op.packing.depth == 2


def _gains(reader: Node) -> tuple[object, ...]:
    """Returns the operands that a kernel rounds anyway, or whose memory traffic takes most of its time."""
    if isinstance(reader.target, Bfloat16Attention):
        return reader.args[:3]
    is_bound_by_memory = isinstance(reader.target, Depthwise | MaxPool | WinogradInput)
    return reader.args[:1] if is_bound_by_memory or _multiplies_pairs(reader) else ()


def _write_narrow(kernel: Node) -> None:
    """Rounds a kernel's result if only kernels read it, directly or after moves, and one of them gains by that."""
    moved = [kernel]
    for node in moved:
        moved += [user for user in node.users if _only_moves(user)]
    readers = [user for node in moved for user in node.users if user not in moved]
    is_wanted = any(source in moved for reader in readers for source in _gains(reader))
    if is_wanted and all(isinstance(reader.target, _KERNELS) for reader in readers):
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
