"""Defines the base class of the fused ops."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch._subclasses.fake_tensor import FakeTensor

from runner.graph.nodes import Shape
from runner.graph.sizes import Size, as_symbolic, fixed, product


@dataclass(frozen=True)
class FusedOp(ABC):
    """Describes an op that becomes one dispatch of our own kernels, and computes in float32 unless it is quantized.

    An instance is the target of its graph node. Its fields are all that a kernel depends on,
    so equal instances share one kernel.
    """

    dtype: ClassVar[torch.dtype | None] = None
    """The result has this dtype. With None, it has the first operand's."""
    is_in_place: ClassVar[bool] = False
    """If true, the kernel writes into its last operand, whose memory then is the result."""

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """Returns the result's shape."""

    @property
    @abstractmethod
    def flops(self) -> Size:
        """Returns the number of arithmetic operations in one call, counting a multiply-add as two."""

    @abstractmethod
    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        """Computes the op in PyTorch, on the same packed operands as the kernel."""

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def __name__(self) -> str:
        return re.sub(r"(?<=.)([A-Z])", r"_\1", type(self).__qualname__).lower()

    def __call__(self, *operands: torch.Tensor) -> torch.Tensor:
        if isinstance(operands[0], FakeTensor):
            return operands[0].new_empty(as_symbolic(self.shape), dtype=self.dtype)
        return self.reference(*operands).reshape([*map(fixed, self.shape)]).contiguous()
