"""Counts the FLOPs and the memory traffic of a dispatch that IREE generated, from its loop nests."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir

from runner.perf.dispatches import operations
from runner.perf.dispatches.operations import Tensor, product

_ARITHMETIC = tuple(f"arith.{name}f" for name in ("add", "sub", "mul", "div", "rem", "neg", "maximum", "minimum"))
_ARITHMETIC += ("arith.maxnumf", "arith.minnumf", "math.", "complex.")
_MOVES = ("index", "yield", "pack", "unpack", "gather", "scatter", "map_load", "map_store", "im2col")
_SOFTMAX_FLOPS = 5  # Each element takes a maximum, a difference, an exponential, a sum and a quotient.
_LOAD, _STORE = "iree_tensor_ext.dispatch.tensor.load", "iree_tensor_ext.dispatch.tensor.store"


@dataclass(frozen=True)
class Cost:
    """Holds the cost of one call of a kernel. A figure that cannot be counted is None."""

    flops: int | None
    bytes: int | None
    """Each operand and result counts once, which is the least that must move."""
    gathers: bool = False


def total(counts: Iterable[int | None]) -> int | None:
    counts = list(counts)
    return None if None in counts else sum(count or 0 for count in counts)


def of_executable(executable: Any, arguments: Sequence[int | None]) -> Cost:
    """Returns the cost of one dispatch. `arguments` has the value of each operand that is a constant integer."""
    function = operations.within(executable, "func.func")[0].clone(ip=False).operation
    pairs = zip(function.regions[0].blocks[0].arguments, arguments, strict=False)
    operations.specialize(function, {parameter: value for parameter, value in pairs if value is not None})
    operations.run_passes(function, "linalg-generalize-named-ops")

    loads = {op.result: _reads(op.result) for op in operations.within(function, _LOAD)}
    stores = [Tensor.of(_before_cast(op.operands[0])).bytes for op in operations.within(function, _STORE)]
    return Cost(
        flops=total(map(_flops, operations.within(function, "linalg.", "iree_linalg_ext."))),
        bytes=total([*loads.values(), *stores]),
        gathers=any(size != Tensor.of(value).bytes for value, size in loads.items()),
    )


def _flops(op: Any) -> int | None:
    match op.name.partition(".")[2]:
        case "generic":
            return product([product(_extents(op).values()), len(operations.within(op, *_ARITHMETIC))])
        case "softmax":
            return product([Tensor.of(op.operands[0]).elements, _SOFTMAX_FLOPS])
        case "attention" | "online_attention":
            extents, (query, key, value, *_) = _extents(op), map(_axes, op.attributes["indexing_maps"])
            loops = ({*query, *key}, {*query, *key, *value} - ({*query} & {*key}) | ({*query} & {*value}))
            return total(product([2, *(extents[axis] for axis in axes)]) for axes in loops)
    return 0 if op.name.partition(".")[2] in _MOVES else None


def _reads(value: Any) -> int | None:
    """Returns the bytes that are read from a tensor. Of a lookup table, only the elements that are looked up count."""
    tensor, looked_up = Tensor.of(value), []
    for user in (use.owner.operation for use in value.uses):
        if user.name == "tensor.extract" and user.parent.name == "linalg.generic":
            looked_up.append(product(_extents(user.parent).values()))
        elif user.name == "iree_linalg_ext.gather" and user.operands[0] == value:
            looked_up.append(Tensor.of(user.results[0]).elements)
        else:
            return tensor.bytes
    sizes = [size for size in (product([total(looked_up), tensor.element_bytes]), tensor.bytes) if size is not None]
    return min(sizes, default=None)


def _extents(op: Any) -> dict[int, int | None]:
    """Returns the length of each of the op's loops, from the operands that it indexes directly."""
    extents: dict[int, int | None] = {}
    for operand, indexing in zip(op.operands, op.attributes["indexing_maps"], strict=False):
        shape = Tensor.of(_before_cast(operand)).shape if operations.is_tensor(operand) else ()
        for expression, size in zip(indexing.value.results, shape, strict=True):
            if isinstance(expression, ir.AffineDimExpr) and extents.get(expression.position) is None:
                extents[expression.position] = size
    return extents


def _axes(indexing: Any) -> list[int]:
    return [expression.position for expression in indexing.value.results if isinstance(expression, ir.AffineDimExpr)]


def _before_cast(value: Any) -> Any:
    is_cast = isinstance(value, ir.OpResult) and value.owner.operation.name == "tensor.cast"
    return value.owner.operands[0] if is_cast and None in Tensor.of(value).shape else value
