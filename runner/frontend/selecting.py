"""Rewrites the PyTorch calls whose results have a size that depends on data, in terms of `FoundSizes`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from runner.frontend.found_sizes import FoundSizes
from runner.graph.ops.opaque import sliced

# These functions take sizes, and accept a tensor of one integer for any of them. Each maps to the first such argument.
_TAKE_SIZES = dict.fromkeys(("arange", "zeros", "ones", "empty"), 0) | dict.fromkeys(
    ("topk", "narrow", "view", "reshape", "expand", "repeat", "new_zeros", "new_ones"), 1
)


class SelectingOnHost(TorchFunctionMode):
    """Takes over the calls during one run of a model. A size's key is its number in the order of the calls."""

    def __init__(self, found: FoundSizes) -> None:
        super().__init__()
        self._found, self._keys = found, itertools.count()
        self._rewrites: Mapping[str, Callable[..., Any]] = {
            "nonzero": self._nonzero,
            "argwhere": self._nonzero,
            "where": lambda *args, **kwargs: (
                NotImplemented if args[1:] or kwargs else self._nonzero(*args, as_tuple=True)
            ),
            "masked_select": self._masked_select,
            "__getitem__": self._get,
            "__setitem__": self._set,
            "index": lambda x, indices: self._get(x, tuple(slice(None) if item is None else item for item in indices)),
            "repeat_interleave": self._repeat_interleave,
            "unique": self._unique,
            "item": self._size_of,
            "_local_scalar_dense": self._size_of,
        }

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        if name in self._rewrites and (result := self._rewrites[name](*args, **kwargs)) is not NotImplemented:
            return result
        if (first := _TAKE_SIZES.get(name)) is not None:
            sizes, kwargs = tree_map(self._as_size, (tuple(args[first:]), kwargs))
            args = (*args[:first], *sizes)
        return func(*args, **kwargs)

    def _size_of(self, x: Tensor) -> Any:
        return (
            NotImplemented
            if x.is_floating_point() or x.dtype == torch.bool
            else self._found.number(next(self._keys), x)
        )

    def _as_size(self, item: Any) -> Any:
        return self._size_of(item) if _is_integer(item) else item

    def _nonzero(self, input: Tensor, *, as_tuple: bool = False) -> Any:
        x = torch.atleast_1d(input) if as_tuple else input
        (indices,) = self._found.select("nonzero", next(self._keys), [x], lambda count: [(count, x.dim())])
        return indices.unbind(1) if as_tuple else indices

    def _masked_select(self, input: Tensor, mask: Tensor) -> Tensor:
        x, mask = torch.broadcast_tensors(input, mask)
        result: Tensor = x.flatten().index_select(0, self._nonzero(mask.flatten())[:, 0])
        return result

    def _get(self, x: Tensor, index: Any) -> Any:
        if (plain := self._without_masks(index)) is None:
            return NotImplemented
        if not all(isinstance(item, slice) and item.step is None for item in plain):
            return x[plain]
        for axis, item in enumerate(plain):
            x = sliced(
                x, axis, 0 if item.start is None else item.start, x.shape[axis] if item.stop is None else item.stop
            )
        return x

    def _set(self, x: Tensor, index: Any, values: Any) -> Any:
        """Writing one value under a mask is a `where`, which needs no sizes."""
        if not isinstance(values, Tensor) or not values.dim() or (plain := self._without_masks(index)) is None:
            return NotImplemented
        x[plain] = values
        return None

    def _without_masks(self, index: Any) -> tuple[Any, ...] | None:
        """Returns the index with positions for its masks and sizes for its slices' tensors. None means it has none."""
        items, plain = index if isinstance(index, tuple) else (index,), list[Any]()
        if not any(
            _is_mask(item) or (isinstance(item, slice) and any(map(_is_integer, _ends(item)))) for item in items
        ):
            return None
        for item in items:
            if isinstance(item, slice):
                item = slice(self._as_size(item.start), self._as_size(item.stop), item.step)  # noqa: PLW2901
            plain += self._nonzero(item, as_tuple=True) if _is_mask(item) else [item]
        return tuple(plain)

    def _repeat_interleave(
        self, input: Tensor, repeats: Any = None, dim: int | None = None, *, output_size: int | None = None
    ) -> Any:
        if output_size is not None or not isinstance(counts := input if repeats is None else repeats, Tensor):
            return NotImplemented
        x = input.flatten() if dim is None else input
        counts = counts.reshape(-1).expand(x.shape[dim or 0])
        (positions,) = self._found.select("repeat", next(self._keys), [counts], lambda count: [(count,)])
        return positions.to(input.dtype) if repeats is None else x.index_select(dim or 0, positions)

    def _unique(
        self,
        input: Tensor,
        sorted: bool = True,
        return_inverse: bool = False,
        return_counts: bool = False,
        dim: Any = None,
    ) -> Any:
        values, _, inverse, counts = unique(self._found, next(self._keys), input, dim, is_sorted=True)
        others = [inverse.reshape(input.shape) if dim is None else inverse] * return_inverse + [counts] * return_counts
        return (values, *others) if others else values


def unique(found: FoundSizes, key: Any, x: Tensor, axis: int | None, *, is_sorted: bool) -> list[Tensor]:
    """Returns the distinct slices along an axis, where each first occurs, which one each slice is, and their counts."""
    x, axis = (x.flatten(), 0) if axis is None else (x, axis)
    rows = x.movedim(axis, 0)
    rows, op = rows.reshape(rows.shape[0], math.prod(rows.shape[1:])), "unique" if is_sorted else "unique_in_order"
    first, inverse, counts = found.select(op, key, [rows], lambda count: [(count,), (rows.shape[0],), (count,)])
    return [x.index_select(axis, first), first, inverse, counts]


def _is_mask(item: object) -> bool:
    return isinstance(item, Tensor) and item.dtype == torch.bool and item.dim() > 0


def _is_integer(item: object) -> bool:
    return isinstance(item, Tensor) and not item.dim() and item.dtype in (torch.int32, torch.int64)


def _ends(item: slice) -> tuple[Any, Any]:
    return item.start, item.stop
