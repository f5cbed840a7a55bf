"""What every fused op is."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch._subclasses.fake_tensor import FakeTensor

from runner.graph.nodes import Shape
from runner.graph.sizes import Size, fixed, for_fakes, product


@dataclass(frozen=True)
class FusedOp(ABC):
    """A float32 op that becomes one dispatch of our own.

    An instance is the target of its graph node. Its fields are all that a kernel depends on,
    so equal instances share one kernel.
    """

    dtype: ClassVar[torch.dtype | None] = None
    """The result's, where that is not the first operand's."""

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """The result's shape."""

    @property
    @abstractmethod
    def flops(self) -> Size:
        """The arithmetic in one call, counting a multiply-add as two."""

    @abstractmethod
    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        """The same computation in PyTorch, on the same packed operands as the kernel."""

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def __name__(self) -> str:
        return re.sub(r"(?<=.)([A-Z])", r"_\1", type(self).__qualname__).lower()

    def __call__(self, *operands: torch.Tensor) -> torch.Tensor:
        if isinstance(operands[0], FakeTensor):
            return operands[0].new_empty(for_fakes(self.shape), dtype=self.dtype)
        return self.reference(*operands).reshape([*map(fixed, self.shape)]).contiguous()
