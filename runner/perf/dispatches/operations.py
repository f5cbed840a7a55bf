"""Reads sizes and constants from MLIR operations."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir
from iree.compiler.passmanager import PassManager

# These pass their operands through, and hide a constant from the ops that follow.
_BARRIERS = ("util.assume.int", "iree_tensor_ext.dispatch.workload.ordinal")


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int | None, ...]
    """A size that depends on the data is None."""
    element: str

    @classmethod
    def of(cls, value: Any, dynamic: Iterator[int | None] | None = None) -> Tensor:
        kind = ir.RankedTensorType(value.type)
        shape = (size if size >= 0 else next(dynamic or iter(()), None) for size in kind.shape)
        return cls(tuple(shape), str(kind.element_type))

    @property
    def elements(self) -> int | None:
        return product(self.shape)

    @property
    def element_bytes(self) -> int:
        bits = int(match[0]) if (match := re.search(r"\d+", self.element)) else 64
        return max(1, bits // 8) * (2 if self.element.startswith("complex") else 1)

    @property
    def bytes(self) -> int | None:
        return product([*self.shape, self.element_bytes])

    def __str__(self) -> str:
        return "x".join([*("?" if size is None else str(size) for size in self.shape), self.element])


def product(factors: Iterable[int | None]) -> int | None:
    factors = list(factors)
    return None if None in factors else math.prod(factor or 0 for factor in factors)


def is_tensor(value: Any) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def tensors(values: Iterable[Any], dynamic_sizes: Iterable[Any]) -> list[Tensor]:
    """Returns the types of the distinct tensors among the values. IREE lists their dynamic sizes apart, in order."""
    sizes = map(constant, dynamic_sizes)
    return list({value: Tensor.of(value, sizes) for value in values if is_tensor(value)}.values())


def constant(value: Any) -> int | None:
    if not isinstance(value, ir.OpResult) or value.owner.operation.name != "arith.constant":
        return None
    attribute = value.owner.attributes["value"]
    return attribute.value if isinstance(attribute, ir.IntegerAttr) else None


def within(operation: Any, *prefixes: str) -> list[Any]:
    """Returns the nested ops whose names start with one of the prefixes. An op comes before those inside it."""
    inner = (op.operation for region in operation.regions for block in region for op in block)
    return [nested for op in inner for nested in [op] * op.name.startswith(prefixes) + within(op, *prefixes)]


def specialize(function: Any, integers: Mapping[Any, int]) -> None:
    """Replaces these values with constants, and folds everything that follows from them."""
    with ir.InsertionPoint.at_block_begin(function.regions[0].blocks[0]):
        for value, integer in integers.items():
            attributes = {"value": ir.IntegerAttr.get(value.type, integer)}
            value.replace_all_uses_with(ir.Operation.create("arith.constant", [value.type], [], attributes).result)
    for barrier in within(function, *_BARRIERS):
        for result, operand in zip(barrier.results, barrier.operands, strict=True):
            result.replace_all_uses_with(operand)
    run_passes(function, "canonicalize")


def run_passes(function: Any, passes: str) -> None:
    PassManager.parse(f"{function.name}({passes})").run(function)
