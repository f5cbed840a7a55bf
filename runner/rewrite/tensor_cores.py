"""Gives tensor cores their operands as they want them. A cuda kernel takes whatever type each of its buffers has."""

from __future__ import annotations

import dataclasses
from functools import partial

import torch
from torch.fx import Graph, Node

from runner.graph.edit import cast, emit, prune, replace, reshape
from runner.graph.nodes import aten, is_constant, operand, shape, value
from runner.ops import panels
from runner.ops.convolution import Convolution
from runner.ops.fused import FusedOp
from runner.ops.linear import Linear

_TF32_UNUSED_BITS = 13


def prepare(graph: Graph, products: str) -> None:
    """`products` is as `Recipe.products` gives it."""
    for node in _kernels(graph):
        replace(node, partial(_repack, is_tf32=products == "tf32"))
    if products != "tf32":
        dtype = getattr(torch, products)
        for node in _kernels(graph):
            replace(node, partial(_read_narrow, dtype=dtype))
        prune(graph)
        for node in _kernels(graph):
            _write_narrow(node, dtype)
    prune(graph)


def to_tf32(weight: torch.Tensor) -> torch.Tensor:
    """Tensor cores cut off the last bits, which would shrink every layer's result. This rounds them first."""
    rounded = (weight.view(torch.int32) + (1 << _TF32_UNUSED_BITS - 1)) & -(1 << _TF32_UNUSED_BITS)
    return torch.where(weight.isfinite(), rounded.view(torch.float32), weight)


def _kernels(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if isinstance(node.target, FusedOp)]


def _repack(node: Node, is_tf32: bool) -> Node | None:
    if not isinstance(op := node.target, Linear | Convolution):
        return None
    x, _, *rest = node.args
    packed = emit(panels.pack, operand(operand(node, 1)), op.storage, 1)
    return emit(dataclasses.replace(op, panel=1), x, emit(to_tf32, packed) if is_tf32 else packed, *rest)


def _read_narrow(node: Node, dtype: torch.dtype) -> None:
    """What was widened for a kernel is read as it was. What IREE computes for a product is rounded as it is made."""
    for position in range(len(node.args)):
        given = operand(node, position)
        source = _before_reshapes(given)
        if is_constant(source) or source.op == "placeholder" or isinstance(source.target, FusedOp):
            continue
        if _is_cast(source) and value(operand(source)).dtype == dtype:
            node.update_arg(position, reshape(operand(source), shape(given)))
        elif position == 0 and isinstance(node.target, Linear | Convolution):
            node.update_arg(position, reshape(cast(source, dtype), shape(given)))


def _write_narrow(node: Node, dtype: torch.dtype) -> None:
    """Halves the traffic of a result that only kernels read, or that is rounded anyway."""
    views = [node]
    for view in views:
        views += [user for user in view.users if user.target is aten.reshape.default]
    readers = [user for view in views for user in view.users if user not in views]
    casts = [reader for reader in readers if _is_cast(reader) and value(reader).dtype == dtype]
    if all(reader in casts or isinstance(reader.target, FusedOp) for reader in readers):
        for view in views:
            view.meta["val"] = value(view).to(dtype)
            view.meta.pop("tensor_meta", None)
        for needless in casts:
            needless.replace_all_uses_with(operand(needless))


def _before_reshapes(node: Node) -> Node:
    return _before_reshapes(operand(node)) if node.target is aten.reshape.default else node


def _is_cast(node: Node) -> bool:
    return node.target is aten._to_copy.default
