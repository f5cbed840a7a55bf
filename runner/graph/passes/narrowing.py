"""Keeps the tensors that cuda kernels read and write in 16 bits. Those kernels accept any float type in a buffer."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch.fx import Graph, Node

from runner.graph.edit import cast, prune, replace, reshape
from runner.graph.nodes import aten, is_constant, is_float32, operand, shape, value
from runner.graph.ops.attention import Attention
from runner.graph.ops.convolution import Convolution
from runner.graph.ops.elementwise import Elementwise
from runner.graph.ops.float8 import Float8Rows
from runner.graph.ops.fused import FusedOp
from runner.graph.ops.linear import Linear
from runner.graph.passes.views import before_reshapes
from runner.graph.views import VIEW_OPS


def between_kernels(graph: Graph, dtype: torch.dtype) -> None:
    for node in _kernels(graph):
        replace(node, partial(_read_narrow, dtype=dtype))
    prune(graph)
    for node in filter(is_float32, _kernels(graph)):
        _write_narrow(node, dtype)
    prune(graph)


def _kernels(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if isinstance(node.target, FusedOp)]


def _read_narrow(node: Node, dtype: torch.dtype) -> None:
    """Skips the casts that widen a kernel's operands. A GEMM's input gets a narrowing cast, for IREE to fuse."""
    for position in range(len(node.args)):
        given = operand(node, position)
        source = before_reshapes(given)
        if is_constant(source) or source.op == "placeholder" or isinstance(source.target, FusedOp):
            continue
        if _is_cast(source) and value(operand(source)).dtype == dtype:
            node.update_arg(position, reshape(operand(source), shape(given)))
        elif position == 0 and isinstance(node.target, Linear | Convolution | Float8Rows):
            node.update_arg(position, reshape(cast(source, dtype), shape(given)))


def _write_narrow(node: Node, dtype: torch.dtype) -> None:
    """Stores a result in 16 bits if only kernels read it or it is narrowed anyway, which halves its traffic."""
    views = [node]
    for view in views:
        views += [user for user in view.users if user.target in VIEW_OPS]
    readers = [user for view in views for user in view.users if user not in views]
    casts = [reader for reader in readers if _is_cast(reader) and value(reader).dtype == dtype]
    if not all(reader in casts or isinstance(reader.target, FusedOp) for reader in readers):
        return
    if isinstance(op := node.target, Elementwise):
        # It may compute a mask or a table of angles, which need float32's range or precision.
        is_exact = op.only_moves and all(value(source).dtype == dtype for source in node.all_input_nodes)
        if not (is_exact or casts or any(source in views for reader in readers for source in _multiplied(reader))):
            return
    for view in views:
        view.meta["val"] = value(view).to(dtype)
        view.meta.pop("tensor_meta", None)
    for needless in casts:
        needless.replace_all_uses_with(operand(needless))


def _multiplied(kernel: Node) -> Sequence[object]:
    """Returns the operands that a kernel rounds to 16 bits or fewer for the tensor cores."""
    if isinstance(kernel.target, Attention):
        return kernel.args[:3]
    return kernel.args[:1] if isinstance(kernel.target, Linear | Convolution | Float8Rows) else ()


def _is_cast(node: Node) -> bool:
    return node.target is aten._to_copy.default
