"""Keeps long sums as accurate as PyTorch's.

IREE adds each term to one running total, so its error grows with the number of terms: the mean of a plain image is off
by 3%. Here a long sum goes to one of the CPU's kernels, or IREE takes it in float64, or in short blocks whose sums are
added in the same way. `decompositions.reductions` first spells variances, norms and softmaxes as sums.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import statically_known_true

from runner.graph import edit
from runner.graph.nodes import arguments, aten, is_constant, is_float32, numel, operand, shape, value
from runner.graph.ops import reductions
from runner.graph.passes import layout
from runner.graph.passes.corrections import decompose_with
from runner.graph.passes.decompositions.reductions import SHORT, SHORT_K, axes_of, is_short, widened
from runner.graph.passes.decompositions.registry import AS_SUMS, Decomposition
from runner.graph.sizes import product

# A block at each level has at most this many terms. A dynamic length goes through all levels, and the rest is serial.
_BLOCKS = (SHORT, SHORT, 4 * SHORT)
_REDUCTIONS: dict[Any, type[reductions.Sum]] = {
    aten.sum.default: reductions.Sum,
    aten.sum.dim_IntList: reductions.Sum,
    aten.cumsum.default: reductions.RunningSum,
    aten.amax.default: reductions.Maximum,
    aten.amin.default: reductions.Minimum,
}


def split(graph: Graph, method: Literal["blocks", "float64", "kernels"]) -> None:
    """Rewrites long sums by this method. With "kernels", a sum that no kernel takes is left to IREE in float64."""
    has_float64 = method != "blocks"
    rules: dict[Any, Decomposition] = dict.fromkeys((aten.sum.default, aten.sum.dim_IntList), _sum)
    rules[aten.cumsum.default] = _running_sum
    # The example may fit one block, and PyTorch would then take the number of blocks to be 1 at every size.
    with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        if method == "kernels":
            edit.apply(graph, {aten._softmax.default, aten._log_softmax.default}, _softmax_as_kernel)
        decompose_with(graph, AS_SUMS)
        if method == "kernels":
            layout.sink_permutes(graph)
            edit.apply(graph, {*_REDUCTIONS, aten.mm.default, aten.bmm.default}, _as_kernel)
        decompose_with(graph, {aten.mm.default: _split_k, aten.bmm.default: _split_k})
        decompose_with(graph, {op: partial(rule, has_float64) for op, rule in rules.items()})


def _softmax_as_kernel(node: Node) -> Node | None:
    x, axes = operand(node), axes_of(value(node), [arguments(node)["dim"]])
    if is_constant(node) or not is_float32(x, node) or is_short(value(x), axes) or axes != [len(shape(x)) - 1]:
        return None
    op = reductions.Softmax(product(shape(x)[:-1]), shape(x)[-1], node.target is aten._log_softmax.default)
    return edit.reshape(edit.emit(op, edit.reshape(x, op.shape)), shape(node))


def _as_kernel(node: Node) -> Node | None:
    x, named = operand(node), arguments(node)
    if is_constant(node) or not is_float32(node, *node.all_input_nodes):
        return None
    if node.target in (aten.mm.default, aten.bmm.default):
        if statically_known_true(value(x).shape[-1] <= SHORT_K):
            return None
        result = reductions.multiply(edit.with_rank(x, 3), edit.with_rank(operand(node, 1), 3))
    else:
        is_scan = node.target is aten.cumsum.default
        axes = axes_of(value(x), [named["dim"]] if is_scan else named.get("dim"))
        if is_short(value(x), axes) or (not is_scan and _is_broadcast(x)):
            return None
        result = reductions.along(_REDUCTIONS[node.target], x, axes)
    return edit.reshape(result, shape(node))


def _is_broadcast(node: Node) -> bool:
    """Returns whether a tensor comes from smaller ones, like pairwise distances, which IREE sums without storing."""
    if node.target is aten.expand.default:
        return True
    if len(node.users) > 1 or torch.Tag.pointwise not in getattr(node.target, "tags", ()):
        return False
    return all(numel(x) != numel(node) or _is_broadcast(x) for x in node.all_input_nodes)


def _sum(
    has_float64: bool, x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    axes = axes_of(x, dim)
    if not (dtype or x.dtype).is_floating_point or is_short(x, axes):
        return NotImplemented
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes]
    x = widened(x.to(dtype or x.dtype))
    if has_float64 and x.dtype == torch.float32:
        return x.double().sum(axes, keepdim)
    for is_summed, run in itertools.groupby(reversed(range(x.dim())), axes.__contains__):
        if is_summed:
            adjacent = sorted(run)
            x = _in_blocks(_merged(x, adjacent[0], adjacent[-1] + 1), adjacent[0])
    return x.reshape(kept)


def _in_blocks(x: Tensor, axis: int) -> Tensor:
    """Sums an axis in blocks. A block's terms lie far apart, so that adjacent lanes read adjacent elements."""
    for most in _BLOCKS:
        if not statically_known_true(x.shape[axis] <= most):
            blocks, terms = _cut(x.shape[axis], most)
            x = _as_matrix(x, axis, terms, blocks).sum(axis)
    return x.sum(axis)


def _running_sum(has_float64: bool, x: Tensor, dim: int, *, dtype: Any = None) -> Any:
    if not (dtype or x.dtype).is_floating_point or is_short(x, axes := axes_of(x, [dim])):
        return NotImplemented
    x = widened(x.to(dtype or x.dtype))
    if has_float64 or x.dtype == torch.float64:  # On the CPU, PyTorch too keeps one running total in float64.
        return x.double().cumsum(dim)
    return _running_in_blocks(x, axes[0], _BLOCKS)


def _running_in_blocks(x: Tensor, axis: int, levels: Sequence[int]) -> Tensor:
    """Computes a cumulative sum by scanning each block alone, and then adding the total of the blocks before it."""
    length = x.shape[axis]
    if not levels or statically_known_true(length <= levels[0]):
        return x.cumsum(axis)
    blocks, terms = _cut(length, levels[0])
    within = _as_matrix(x, axis, blocks, terms).cumsum(axis + 1)
    totals = _running_in_blocks(within.select(axis + 1, -1), axis, levels[1:])
    before = _padded(totals, axis, 1, 0).narrow(axis, 0, blocks)
    return _merged(within + before.unsqueeze(axis + 1), axis, axis + 2).narrow(axis, 0, length)


def _split_k(a: Tensor, b: Tensor) -> Any:
    """Splits a GEMM along K, and sums the blocks' results. Those take no more memory than an operand does."""
    K, sides = a.shape[-1], [side for side in (a.shape[-2], b.shape[-1]) if isinstance(side, int)]
    most = max(SHORT_K // 2, min(sides, default=0))
    if not a.is_floating_point() or statically_known_true(2 * most >= K):
        return NotImplemented
    blocks, terms = _cut(K, most)
    left = _as_matrix(widened(a), a.dim() - 1, blocks, terms).transpose(-2, -3)
    right = _as_matrix(widened(b), b.dim() - 2, blocks, terms)
    partials = torch.bmm(_merged(left, 0, left.dim() - 2), _merged(right, 0, right.dim() - 2))
    return partials.reshape(*left.shape[:-1], b.shape[-1]).sum(-3)


def _cut(length: int, most: int) -> tuple[int, int]:
    """Returns how many blocks of how many terms cover a length. They fit exactly if it has a divisor near `most`."""
    if isinstance(length, int):
        for terms in range(most, most // 4, -1):
            if length % terms == 0:
                return length // terms, terms
    return (length + most - 1) // most, torch.sym_min(length, most)


def _as_matrix(x: Tensor, axis: int, rows: int, columns: int) -> Tensor:
    """Turns one axis into two, with zeros after its last element."""
    if not statically_known_true(rows * columns == x.shape[axis]):
        x = _padded(x, axis, 0, rows * columns - x.shape[axis])
    return x.reshape(*x.shape[:axis], rows, columns, *x.shape[axis + 1 :])


def _merged(x: Tensor, start: int, stop: int) -> Tensor:
    return x.reshape(*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:])


def _padded(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    return torch.constant_pad_nd(x, [0, 0] * (x.dim() - axis - 1) + [before, after])
