"""Runs a graph with random rounding, to show how far float32 rounding alone can move its results.

Each op is computed in float64, and each result that float32 cannot hold is moved at random by up to one ULP. Results
that float32 can hold, such as whole numbers and copies of inputs, are kept, since every implementation gets them right.

A random error seldom changes the result of a `round` or a comparison, but among a million elements one usually does. So
an inexact operand of such an op is biased in one direction, by more than a sum's rounding error. Two runs, one biased
up and one down, then cross every threshold that another implementation might cross.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from runner.graph.nodes import aten

_ULP = torch.finfo(torch.float32).eps
_BIAS = 32 * _ULP
# A rounded value is scaled by 1 plus this, which is far too little to matter. The mark tells later ops that the value
# is inexact, and keeps an op that only moves the value from rounding it again.
_MARK = 2.0**-45
_PIECE = 32749  # A prime is no multiple of a row's length.

_DISCONTINUOUS = {aten.round, aten.floor, aten.ceil, aten.trunc, aten.floor_divide, aten.remainder, aten.fmod}
_COMPARISONS = {aten.lt, aten.le, aten.gt, aten.ge}
_RANKINGS = {aten.argmax, aten.argmin, aten.max, aten.min, aten.sort, aten.topk}
# PyTorch does not specify the order of ties in these ops. Each maps to the position of its `dim` argument.
_AXIS_OF_RANKING: dict[Any, int] = {aten.topk.default: 2, aten.sort.default: 1}
# Other libraries often compute these with a small absolute error, which is large relative to a small result.
_SATURATING = {aten.sigmoid, aten.tanh, aten.erf, aten.gelu, aten.elu, aten.expm1}


class RandomRounding:
    """Calls the ops of a float64 run with random rounding. An even `number` biases upwards, an odd one downwards."""

    def __init__(self, number: int, *, is_approximate: bool = False) -> None:
        """With `is_approximate`, functions such as sigmoid get an absolute error of a ULP of 1, like ONNX Runtime."""
        self._generator = torch.Generator().manual_seed(number)
        self._bias, self._is_approximate = _BIAS * (-1) ** number, is_approximate

    def __call__(self, op: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if getattr(op, "is_view", False):
            return op(*args, **kwargs)
        packet = getattr(op, "overloadpacket", None)
        if args and _is_float(args[0]):
            args = (self._perturbed_operand(op, args, kwargs), *args[1:])
        result: Any = self._with_ties_shuffled(op, args, kwargs) if op in _AXIS_OF_RANKING else op(*args, **kwargs)
        if self._is_approximate and packet in _SATURATING and _is_float(result):
            result = result + 2 * _ULP * self._noise(result)
        return tree_map_only(_is_float, self._rounded, result)

    def _perturbed_operand(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        x: Tensor = args[0]
        packet, dtype = getattr(op, "overloadpacket", None), kwargs.get("dtype") or x.dtype
        is_cast = packet is aten._to_copy and not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
        if is_cast and not ((x > torch.iinfo(dtype).min - 1.0) & (x < torch.iinfo(dtype).max + 1.0)).all():
            raise RuntimeError(f"a value is out of the range of {dtype}, so the result is undefined")
        if is_cast or packet in _DISCONTINUOUS or kwargs.get("rounding_mode"):
            return torch.where(_is_rounded(x), x + self._bias * _magnitude(x), x)
        if packet in _COMPARISONS:  # An element stays equal to a copy of itself, as in `x >= x.max()`.
            return torch.where(_is_rounded(x) & (x != args[1]), x + self._bias * _magnitude(x), x)
        if packet in _RANKINGS:
            return torch.where(_is_rounded(x), x * (1 + _BIAS * self._noise(x)), x)
        return x

    def _with_ties_shuffled(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        x, position = args[0], _AXIS_OF_RANKING[op]
        axis = args[position] if len(args) > position else kwargs.get("dim", -1)
        order = torch.randperm(x.shape[axis] if x.dim() else 1, generator=self._generator)
        values, indices = op(x.index_select(axis, order), *args[1:], **kwargs)
        return values, order[indices]

    def _rounded(self, x: Tensor) -> Tensor:
        """Rounds a tensor in pieces that stay in the cache, and that all use the same noise."""
        flat, result = x.reshape(-1), x.new_empty(x.shape)
        noise = self._noise(flat[:_PIECE])
        for piece, own in zip(flat.split(_PIECE), result.view(-1).split(_PIECE), strict=True):
            is_new = (piece - piece.float()).abs_() > 2 * _MARK * piece.abs()
            moved = torch.addcmul(piece, piece, noise[: len(piece)], value=_ULP).float().double().mul_(1 + _MARK)
            own.copy_(torch.where(is_new, moved, piece))
        return result

    def _noise(self, x: Tensor) -> Tensor:
        return torch.empty(x.shape, dtype=x.dtype).uniform_(-1, 1, generator=self._generator)


def _is_float(item: object) -> bool:
    return isinstance(item, Tensor) and item.is_floating_point()


def _is_rounded(x: Tensor) -> Tensor:
    return x != x.float()


def _magnitude(x: Tensor) -> Tensor:
    """Returns |x|, but at least its median, because a sum that is small by chance has the error of its terms."""
    sizes = x.abs().nan_to_num(0, 0)
    return sizes.maximum(sizes.median()) if x.numel() else sizes
