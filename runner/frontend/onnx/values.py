"""Represents the values on the edges of an ONNX graph while it is traced.

ONNX passes shapes, axes and pads as tensors, where PyTorch wants Python numbers. So a value is a tensor of the traced
program, a literal that is known while tracing, or a traced tensor whose numbers can be resolved on demand.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from onnx import GraphProto, TensorProto, helper
from torch import Tensor

from runner.core.interface.arrays import Array
from runner.core.interface.dtypes import name_of, numpy_dtype
from runner.frontend.onnx.ratios import Ratio

MAX_LITERAL = 64
"""A value with more elements than this is never kept as Python numbers."""

FOUR_BIT = {torch.int4: (-8, 7), torch.uint4: (0, 15)}  # type: ignore[attr-defined]
"""Each of these dtypes maps to its range. A value of such a dtype has a tensor of int8."""

_MAX_SIZES = 16
_INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (4, 8, 16, 32, 64)]
_DTYPES = ("float32", "float64", "float16", "bfloat16", "bool", *_INTEGERS)


class Untranslatable(Exception):
    """Reports that the graph needs something that has no translation. The message names it."""


@dataclass(frozen=True, eq=False)
class OnnxValue:
    dtype: torch.dtype
    traced: Tensor | None = None
    literal: Array | None = None
    """Holds the numbers if they are known while tracing. Its dtype is `object` if some are symbolic sizes."""
    resolve: Callable[[], Array] | None = None
    """Computes a traced tensor's numbers, at the cost of fixing the weights and inputs that they come from."""
    read: Callable[[], Array] | None = None
    """Gives a few traced integers as sizes that depend on data, at the cost of a break between two stages."""
    varies: bool = False
    """If this is set, `resolve` would fix an input of a dynamic build, so sizes are rather read."""
    stored: Array | None = None
    """Holds a weight's numbers. They may choose between translations that are all right for them."""

    @classmethod
    def of_tensor(cls, tensor: Tensor, resolve: Callable[[], Array] | None = None) -> OnnxValue:
        return cls(tensor.dtype, traced=tensor, resolve=resolve)

    @classmethod
    def of_array(cls, array: Array) -> OnnxValue:
        dtype = named_dtype(array.dtype.name)
        return cls(dtype, literal=array.astype(np.int8) if dtype in FOUR_BIT else array)

    @classmethod
    def of_items(cls, items: Sequence[Any], shape: Sequence[int], dtype: torch.dtype = torch.int64) -> OnnxValue:
        array = np.fromiter(items, object)
        is_symbolic = any(isinstance(item, torch.SymInt | Ratio) for item in items)
        return cls(dtype, literal=(array if is_symbolic else array.astype(name_of(dtype))).reshape(shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape if self.literal is None else self.literal.shape)

    @property
    def numbers(self) -> Array | None:
        """Returns the numbers of a weight or of a literal that holds no symbolic size."""
        return self.stored if self.literal is None or self.literal.dtype == object else self.literal

    @property
    def is_knowable(self) -> bool:
        return self.literal is not None or self.resolve is not None

    @property
    def is_plain_literal(self) -> bool:
        """Tells whether the literal is worth keeping as numbers. Floats that come from sizes are rather traced."""
        array = self.assumed
        return array.size <= MAX_LITERAL and not (array.dtype == object and self.dtype.is_floating_point)

    @property
    def may_be_sizes(self) -> bool:
        """Tells whether the value is a few integers, as a shape or a count is."""
        is_static = self.dtype in (torch.int32, torch.int64) and all(isinstance(size, int) for size in self.shape)
        return is_static and 0 < math.prod(self.shape) <= _MAX_SIZES

    @functools.cached_property
    def tensor(self) -> Tensor:
        if self.literal is None:
            assert self.traced is not None
            return self.traced
        if self.literal.dtype != object:
            return constant(self.literal, carrier_of(self.dtype))
        items = [torch.full((), item, dtype=self.dtype) for item in self.literal.flat]
        return torch.stack(items).reshape(self.literal.shape)

    @functools.cached_property
    def assumed(self) -> Array:
        """Returns the numbers that follow from the example's sizes and from its small inputs, which are then fixed."""
        if self.literal is not None:
            return self.literal
        if self.resolve is None:
            raise Untranslatable("a setting that depends on the data")
        return self.resolve()

    @functools.cached_property
    def known(self) -> Array:
        """Returns the numbers, which are symbolic where they are dynamic sizes or come from data."""
        return self.read() if self.read and (self.varies or not self.is_knowable) else self.assumed

    def number(self, rank: int = 0) -> Any:
        """Returns a literal as a Python number if it broadcasts like one against that rank, or else None."""
        array = self.literal
        if array is None or array.size != 1 or array.ndim > rank or array.dtype in (object, bool):
            return None
        return float(array.item()) if self.dtype.is_floating_point else array.item()


@dataclass(frozen=True, eq=False, kw_only=True)
class OnnxSequence(OnnxValue):
    items: tuple[OnnxValue, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    @property
    def may_be_sizes(self) -> bool:
        return False

    @functools.cached_property
    def tensor(self) -> Tensor:
        raise Untranslatable("a sequence that passes through a branch or a loop on data")


@dataclass(frozen=True)
class OnnxSubgraph:
    """Holds the body of a branch or a loop. Calling it runs that graph in the scope of its node."""

    graph: GraphProto
    run: Callable[..., list[OnnxValue]]

    def __call__(self, *inputs: OnnxValue) -> list[OnnxValue]:
        return self.run(*inputs)


def carrier_of(dtype: torch.dtype) -> torch.dtype:
    return torch.int8 if dtype in FOUR_BIT else dtype


def constant(array: Array, dtype: torch.dtype) -> Tensor:
    """Returns a tensor of numbers that were computed while tracing."""
    numbers = array.astype(np.float32) if dtype == torch.bfloat16 else array
    if numbers.size <= 1:
        return torch.full(numbers.shape, numbers.item() if numbers.size else 0, dtype=dtype)
    return torch.tensor(numbers.copy(), dtype=dtype)


def torch_dtype(element_type: int) -> torch.dtype:
    is_string = element_type == TensorProto.STRING
    return named_dtype("string" if is_string else helper.tensor_dtype_to_np_dtype(element_type).name)


def element_type(dtype: torch.dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(numpy_dtype(name_of(dtype)))


def named_dtype(name: str) -> torch.dtype:
    """Returns the PyTorch dtype of that name. Raises Untranslatable for those that PyTorch has too few ops for."""
    if name not in _DTYPES:
        raise Untranslatable(f"the dtype {name}")
    dtype: torch.dtype = getattr(torch, name)
    return dtype
