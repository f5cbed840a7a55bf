"""Follows a dynamic size through float arithmetic, as in `floor(height / 2)`, where float32 computes that exactly."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from runner.core.interface.sizes import towards_zero

# With a larger denominator, a product with a size might not fit the 24 bits of a float32.
_MAX_DENOMINATOR = 64


class InexactError(Exception):
    """Raised where float32 would round, so that no formula of integers gives the result."""


@dataclass(frozen=True)
class Ratio:
    """Holds a symbolic size over a constant. Any other number here is a Python number or a whole symbolic size."""

    numerator: Any
    denominator: int


def _parts(number: Any, *, must_be_exact: bool = True) -> tuple[Any, int]:
    """Returns a numerator and a denominator. An inexact quotient still rounds to the right whole number."""
    if isinstance(number, Ratio):
        top, bottom = number.numerator, number.denominator
    else:
        top, bottom = number.as_integer_ratio() if isinstance(number, float) and number - number == 0 else (number, 1)
    if isinstance(top, float) or (must_be_exact and (bottom > _MAX_DENOMINATOR or bottom & (bottom - 1))):
        raise InexactError
    return top, bottom


def _ratio(top: Any, bottom: int) -> Any:
    return top if bottom == 1 else Ratio(top, bottom)


def _sum(a: Any, b: Any, sign: int = 1) -> Any:
    (p, q), (r, s) = _parts(a), _parts(b)
    return _ratio(p * (max(q, s) // q) + sign * r * (max(q, s) // s), max(q, s))


def _product(a: Any, b: Any) -> Any:
    (p, q), (r, s) = _parts(a), _parts(b)
    return _ratio(p * r, q * s)


def _quotient(a: Any, b: Any) -> Any:
    (p, q), (r, s) = _parts(a), _parts(b)
    if not isinstance(r, int) or r <= 0:
        raise InexactError
    return _ratio(p * s, q * r)


def _rounded(divide: Callable[[Any, int], Any]) -> Callable[[Any], Any]:
    return lambda number: divide(*_parts(number, must_be_exact=False))


ARITHMETIC: Mapping[str, Callable[..., Any]] = {
    "Add": _sum,
    "Sub": lambda a, b: _sum(a, b, -1),
    "Mul": _product,
    "Div": _quotient,
    "Floor": _rounded(lambda top, bottom: top // bottom),
    "Ceil": _rounded(lambda top, bottom: (top + bottom - 1) // bottom),
}
truncated = _rounded(towards_zero)
