"""Runs unmodified PyTorch code in float64, without copying the model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

T = TypeVar("T")


def in_float64(function: Callable[..., T], *args: Any) -> T:
    """Calls the function with the floating-point operands and results of every PyTorch op cast to float64."""
    with _Widening():
        return function(*args)


class _Widening(TorchFunctionMode):
    def __torch_function__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        args, kwargs = _widened((args, kwargs or {}))
        return _widened(op(*args, **kwargs))


def _widened(values: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, values)
