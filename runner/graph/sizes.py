"""Represents dynamic sizes, which are known only when the model is called.

Comparing two of PyTorch's `SymInt`s gives the answer for the example, and restricts the model to sizes with the same
answer. Two `Formula`s are equal only if they are equal at every size, and they cannot be ordered.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import torch
from torch.fx.node import map_aggregate
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from runner.core.interface import sizes

T = TypeVar("T")

Size: TypeAlias = "int | Formula"

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_USUAL_SIDE = 320


@dataclass(frozen=True)
class Formula:
    """Represents a size as a function of the inputs' dimensions, in a normal form."""

    text: str
    symbolic: Any = field(compare=False)
    """Fake tensors take the size in this form, as one of PyTorch's symbolic numbers."""

    def __repr__(self) -> str:
        return self.text

    def __add__(self, other: Size) -> Size:
        return _combine(operator.add, self, other)

    def __sub__(self, other: Size) -> Size:
        return _combine(operator.sub, self, other)

    def __rsub__(self, other: Size) -> Size:
        return _combine(operator.sub, other, self)

    def __mul__(self, other: Size) -> Size:
        return _combine(operator.mul, self, other)

    def __floordiv__(self, other: Size) -> Size:
        return _combine(operator.floordiv, self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _combine(operator.floordiv, other, self)

    def __mod__(self, other: Size) -> Size:
        return _remainder(self, other)

    def __rmod__(self, other: Size) -> Size:
        return _remainder(other, self)

    __radd__ = __add__
    __rmul__ = __mul__


def size_of(number: Any) -> Size:
    """Converts a plain or symbolic PyTorch number to a plain number or a `Formula`."""
    if not isinstance(number, SYMBOLIC):
        plain: int = number
        return plain
    expression = _expanded(number.node.expr)
    return Formula(text_of(expression), number) if expression.free_symbols else size_of(number.node.pytype(expression))


@functools.lru_cache(4096)
def text_of(expression: Any) -> str:
    """Prints a SymPy expression in the notation of `runner.core.interface.sizes`."""
    return re.sub(r"\b(math\.|torch\._?sym_)", "", PythonPrinter().doprint(_expanded(expression)))


@functools.lru_cache(4096)
def _expanded(expression: Any) -> Any:
    return expression.expand() if getattr(expression, "is_integer", False) else expression


def product(factors: tuple[Size, ...] | list[Size]) -> Size:
    return functools.reduce(operator.mul, factors, 1)


def smaller(a: Size, b: Size) -> Size:
    return _combine(torch.sym_min, a, b)


def larger(a: Size, b: Size) -> Size:
    return _combine(torch.sym_max, a, b)


def least(size: Size) -> int:
    """Returns the size when every dimension is 1. Use it only for decisions that affect nothing but speed."""
    if isinstance(size, int):
        return size
    return max(1, sizes.evaluate(size.text, dict.fromkeys(sizes.names_in(size.text), 1)))


def typical(side: Size) -> int:
    """Returns an image's side when every dimension has a usual size. It too may affect nothing but speed."""
    if isinstance(side, int):
        return side
    return max(1, sizes.evaluate(side.text, dict.fromkeys(sizes.names_in(side.text), _USUAL_SIDE)))


def is_never_negative(size: Size) -> bool:
    """Tells whether the size is sure to be 0 or more. Unlike tracing, it allows for dimensions of 1."""
    if isinstance(size, int):
        return size >= 0
    expression = size.symbolic.node.expr
    return bool(bound_sympy(expression, dict.fromkeys(expression.free_symbols, ValueRanges(1, int_oo))).lower >= 0)


def fixed(size: Size) -> int:
    """Asserts that a size is static, as a weight's always is, and returns it."""
    assert isinstance(size, int), size
    return size


def as_symbolic(arguments: Any) -> Any:
    return substituted(arguments, lambda formula: formula.symbolic)


def at(dimensions: Mapping[str, int], arguments: T) -> T:
    return substituted(arguments, lambda formula: sizes.evaluate(formula.text, dimensions))


def formulas_in(arguments: object) -> list[Formula]:
    formulas: list[Formula] = []
    substituted(arguments, formulas.append)
    return formulas


def substituted(arguments: T, replacement: Callable[[Formula], Any]) -> T:
    """Replaces each formula in the arguments, including those in tuples, lists, dicts and dataclasses (fused ops)."""

    def visit(item: Any) -> Any:
        if isinstance(item, Formula):
            return replacement(item)
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            return dataclasses.replace(item, **substituted(vars(item), replacement))
        return item

    untyped: Any = arguments
    result: T = map_aggregate(untyped, visit)
    return result


def _remainder(a: Size, b: Size) -> Size:
    """Computes the remainder from the quotient, because SymPy's own remainder can be wrong.

    SymPy before 1.15 takes a product of even numbers to be a multiple of 6, 10, 12 and so on, and gives 0 for
    `(2*h + 2) * (2*w + 2) % 6`. PyTorch guards its division against that, but not its remainder.
    """
    return _combine(_by_quotient, a, b)


def _by_quotient(a: Any, b: Any) -> Any:
    return a - a // b * b


def _combine(function: Callable[[Any, Any], Any], a: Size, b: Size) -> Size:
    if not isinstance(a, int | Formula) or not isinstance(b, int | Formula):
        return NotImplemented
    if (formula := a if isinstance(a, Formula) else b if isinstance(b, Formula) else None) is None:
        return size_of(function(a, b))
    # The layers of a model repeat the same few sums, each of which takes SymPy long. The results are kept with the
    # trace's own symbols, for as long as it has found no more of them to be equal.
    symbols = formula.symbolic.node.shape_env
    known: dict[object, Size] = vars(symbols).setdefault("tankrun_sizes", {})
    if (key := (function, a, b, len(symbols.replacements))) not in known:
        known[key] = size_of(function(*as_symbolic((a, b))))
    return known[key]
