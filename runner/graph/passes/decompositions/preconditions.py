"""Restores the checks that PyTorch's kernels make on their operands' values, and that its decompositions leave out.

Each is traced as `torch._assert_async`, which `graph.passes.assertions` turns into an error at the call.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.graph.nodes import aten
from runner.graph.passes.decompositions.operands import promoted
from runner.graph.passes.decompositions.registry import Decomposition, replaces

NO_MESSAGE = "the condition of torch._assert_async is false"

_CHECKS: dict[Any, Decomposition] = {}
"""Maps an op to its check, which takes the op's arguments."""
_DIVISIONS = {
    aten.div.Tensor_mode: [aten.div.Scalar_mode],
    aten.fmod.Tensor: [aten.fmod.Scalar],
    aten.remainder.Tensor: [aten.remainder.Scalar, aten.remainder.Scalar_Tensor],
}
"""Maps each overload that takes two tensors to the overloads that take a number."""


def added_to(table: Mapping[Any, Decomposition]) -> dict[Any, Decomposition]:
    """Returns replacements for the table's entries that also check the preconditions of the ops that have any."""
    checked: dict[Any, Decomposition] = {op: partial(_checked, check, table.get(op)) for op, check in _CHECKS.items()}
    for op, overloads in _DIVISIONS.items():
        checked[op] = partial(_divided_safely, op, table.get(op))
        checked |= {overload: partial(_through_tensors, op, table.get(overload)) for overload in overloads}
    return checked


def _checked(check: Callable[..., None], decomposition: Decomposition | None, *args: Any, **kwargs: Any) -> Any:
    check(*args, **kwargs)
    return decomposition(*args, **kwargs) if decomposition else NotImplemented


def _require(condition: Tensor, failure: str) -> None:
    aten._assert_async.msg(condition.all(), failure)


def _divided_safely(op: Any, decomposition: Decomposition | None, a: Any, b: Any, **mode: Any) -> Any:
    """Divides by 1 where the processor would trap: on a divisor of 0, and on the smallest integer divided by -1.

    The first fails an assertion. The second gives PyTorch's result, except that it fails an assertion too when rounding
    towards zero, where PyTorch itself traps.
    """
    if not _may_trap(a, b, **mode):
        return decomposition(a, b, **mode) if decomposition else NotImplemented
    a, b = promoted(a, b)
    dtype, traps = a.dtype, b == 0
    _require(~traps, "an integer is divided by zero")
    if dtype.is_signed:
        overflows = (a == torch.iinfo(dtype).min) & (b == -1)
        traps = traps | overflows
        if mode.get("rounding_mode") == "trunc" and dtype.itemsize >= 4:
            _require(~overflows, f"{torch.iinfo(dtype).min} is divided by -1, which overflows")
    b = torch.where(traps, 1, b)
    return decomposition(a, b, **mode) if decomposition else op(a, b, **mode)


def _through_tensors(op: Any, decomposition: Decomposition | None, a: Any, b: Any, **mode: Any) -> Any:
    """Hands a division that may trap to `op`, which is the overload that takes two tensors."""
    if _may_trap(a, b, **mode):
        return op(*promoted(a, b), **mode)
    return decomposition(a, b, **mode) if decomposition else NotImplemented


def _may_trap(a: Any, b: Any, rounding_mode: str | None = "floor") -> bool:
    dtype = torch.result_type(a, b)
    if dtype.is_floating_point or dtype.is_complex or rounding_mode is None:
        return False
    # PyTorch wraps a Python number to the tensor's width, so 256 is 0 beside an int8.
    return not isinstance(b, int) or (b + 1) % 256**dtype.itemsize < 2


@replaces(aten._assert_async.default)
def _assert_with_message(condition: Tensor) -> None:
    """Adds a message to an assertion, because PyTorch removes the overload without one as dead code."""
    aten._assert_async.msg(condition, NO_MESSAGE)


@replaces(aten._is_all_true.default)
def _is_all_true(condition: Tensor) -> Tensor:
    return condition.all()


@replaces(aten.one_hot.default, table=_CHECKS)
def check_classes(classes: Tensor, num_classes: int = -1) -> None:
    if num_classes != -1:
        _require((classes >= 0) & (classes < num_classes), "a class of one_hot is negative, or not below num_classes")


@replaces(aten.index_add.default, aten.index_copy.default, table=_CHECKS)
def _check_index_is_not_negative(x: Tensor, dim: int, index: Tensor, *rest: Any, **named: Any) -> None:
    """Rejects a negative index. These ops are decomposed into `index_put`, which would count it from the end."""
    _require(index >= 0, "an index of index_add or index_copy is negative")


@replaces(aten.max_unpool2d.default, aten.max_unpool3d.default, table=_CHECKS)
def _check_unpool_indices(x: Tensor, indices: Tensor, output_size: Sequence[int], *rest: Any) -> None:
    _require((indices >= 0) & (indices < math.prod(output_size)), "an index of max_unpool is outside the output")


@replaces(aten.masked_scatter.default, table=_CHECKS)
def _check_source_is_long_enough(x: Tensor, mask: Tensor, source: Tensor) -> None:
    selected = torch.broadcast_tensors(x, mask)[1].sum()
    _require(selected <= source.numel(), "the mask of masked_scatter selects more elements than its source has")


@replaces(aten.repeat_interleave.Tensor, table=_CHECKS)
def _check_repeats(repeats: Tensor, *, output_size: int | None = None) -> None:
    if output_size is not None:
        _require(repeats >= 0, "a count of repeat_interleave is negative")
        _require(repeats.sum() == output_size, "the counts of repeat_interleave do not add up to its output_size")


@replaces(aten.quantile.default, aten.nanquantile.default, table=_CHECKS)
def _check_quantiles(x: Tensor, q: Tensor, *rest: Any, **named: Any) -> None:
    _require((q >= 0) & (q <= 1), "a q of quantile is not between 0 and 1")


@replaces(aten.binary_cross_entropy.default, table=_CHECKS)
def _check_probabilities(x: Tensor, target: Tensor, *rest: Any, **named: Any) -> None:
    for operand in (x, target):
        _require((operand >= 0) & (operand <= 1), "an operand of binary_cross_entropy is not between 0 and 1")


@replaces(aten.embedding_bag.default, aten.embedding_bag.padding_idx, table=_CHECKS)
def _check_offsets(table: Tensor, indices: Tensor, offsets: Tensor, *rest: Any, **named: Any) -> None:
    failure = "the offsets of embedding_bag do not start at 0, or fall, or pass the number of indices"
    for condition in (offsets[:1] == 0, offsets[:-1] <= offsets[1:], offsets <= indices.shape[0]):
        _require(condition, failure)


@replaces(aten.segment_reduce.default, table=_CHECKS)
def _check_lengths(x: Tensor, reduce: str, *, lengths: Tensor | None = None, axis: int = 0, **named: Any) -> None:
    if lengths is not None and not named.get("unsafe"):
        _require(lengths >= 0, "a length of segment_reduce is negative")
        _require(lengths.sum(-1) == x.shape[axis], "the lengths of segment_reduce do not add up to the axis")
