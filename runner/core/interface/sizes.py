"""Describes the dynamic sizes in a signature, and checks each call against them.

IREE checks none of this. If sizes that should agree do not, it crashes or gives a wrong answer.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from runner.errors import AssumptionError, UsageError

Size: TypeAlias = int | str
"""A size is a number, a dimension's name, or a formula of dimensions in Python's notation."""

_FURTHEST_PADDING = 512
_OPERATORS: Mapping[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, power: (base * 1.0) ** power,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (min, max, abs, round, float, math.floor, math.ceil, math.trunc, math.sqrt, math.pow, math.log2)
}


@dataclass(frozen=True)
class Dimension:
    name: str
    low: int = 1
    high: int | None = None

    def allows(self, size: int) -> bool:
        return self.low <= size and (self.high is None or size <= self.high)


@dataclass(frozen=True)
class Sizes:
    """Holds the constraints on the inputs' dynamic sizes. Axes with the same name must also be equal."""

    dimensions: tuple[Dimension, ...] = ()
    conditions: tuple[str, ...] = ()
    """The model assumed these conditions when it was traced, such as `length % 4 == 0`."""

    def bind(
        self,
        stated: Mapping[str, Sequence[Size]],
        shapes: Sequence[Sequence[int]],
        known: Mapping[str, int] | None = None,
    ) -> dict[str, int]:
        """Checks a call's shapes against the signature's (`stated`), and returns the value of each dimension.

        The dimensions in `known` have their values already.
        """
        values = dict(known or {})
        origins = {name: f"{name} is {size}" for name, size in values.items()}
        axes = []
        for (name, sizes), shape in zip(stated.items(), shapes, strict=True):
            pairs = list(zip(sizes, shape, strict=False))
            if len(shape) != len(sizes) or any(isinstance(size, int) and size != actual for size, actual in pairs):
                raise AssumptionError(
                    f"`{name}` has the shape {list(shape)}, and the model was compiled for {spelled(sizes)}.\n"
                    "Pad it to that shape, or compile the model again for this one."
                )
            axes += [
                (size, actual, f"axis {axis} of `{name}` is {actual}")
                for axis, (size, actual) in enumerate(pairs)
                if isinstance(size, str)
            ]
        for formula, actual, origin in sorted(axes, key=lambda axis: not axis[0].isidentifier()):
            for unknown in names_in(formula) - values.keys():
                offset, one = (evaluate(formula, values | {unknown: size}) for size in (0, 1))
                values[unknown], origins[unknown] = (actual - offset) // (one - offset), origin
            if evaluate(formula, values) != actual:
                others = " and ".join(sorted({origins[name] for name in names_in(formula)} - {origin}))
                because = f"must be {formula}" if not others else f"must be {evaluate(formula, values)}, since {others}"
                raise AssumptionError(f"The sizes do not agree: {origin}, and it {because}.")
        for dimension in self.dimensions:
            if not dimension.allows(values[dimension.name]):
                name, high = dimension.name, "up" if dimension.high is None else f"to {dimension.high}"
                bounds = f"from {dimension.low} {high}"
                raise AssumptionError(f"A size is out of bounds: {origins[name]}, and `{name}` may be {bounds}.")
        for condition in self.conditions:
            if not evaluate(condition, values):
                given = " and ".join(origins[name] for name in sorted(names_in(condition)))
                raise AssumptionError(
                    f"The model was compiled for sizes with {condition}, and {given}.\n"
                    f"{self._remedy(condition, values)}, or compile it again with an example of these sizes."
                )
        return values

    def _remedy(self, broken: str, values: Mapping[str, int]) -> str:
        """Names a near size that meets every condition on a dimension, if the broken one concerns only that."""
        for name in names_in(broken) if len(names_in(broken)) == 1 else ():
            own, now = [condition for condition in self.conditions if names_in(condition) == {name}], values[name]
            for size in (*range(now, now + _FURTHEST_PADDING), *range(now, max(0, now - _FURTHEST_PADDING), -1)):
                if all(evaluate(condition, {name: size}) for condition in own):
                    return f"{'Pad' if size > now else 'Cut'} the inputs until `{name}` is {size}"
        return "Pad the inputs"

    def allow(self, values: Mapping[str, int]) -> bool:
        is_in_bounds = all(dimension.allows(values[dimension.name]) for dimension in self.dimensions)
        return is_in_bounds and all(evaluate(condition, values) for condition in self.conditions)


def towards_zero(a: int, b: int) -> int:
    """Divides as MLIR and ONNX do. While tracing, an uncertain sign becomes a condition on the sizes."""
    return a // b if bool(a >= 0) == bool(b >= 0) else -(-a // b)


def spelled(shape: Sequence[Size]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def evaluate(formula: Size, values: Mapping[str, int], own: Mapping[str, Callable[..., Any]] | None = None) -> Any:
    """Interprets a formula. It may come from a file, so it is never run as Python. `own` overrides functions."""

    def walk(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int() | float() as number):
                return number
            case ast.Name(id=name):
                return values[name]
            case ast.UnaryOp(op=op, operand=operand):
                return _OPERATORS[type(op)](walk(operand))
            case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]):
                return _OPERATORS[type(op)](walk(left), walk(right))
            case ast.BoolOp(op=op, values=terms):
                return (all if isinstance(op, ast.And) else any)(map(walk, terms))
            case ast.IfExp(test=test, body=body, orelse=otherwise):
                return walk(body if walk(test) else otherwise)
            case ast.Call(func=ast.Name(id=name), args=args):
                return {**_FUNCTIONS, **(own or {})}[name](*map(walk, args))
        raise KeyError(ast.unparse(node))

    try:
        return formula if isinstance(formula, int) else walk(parse(formula))
    except ZeroDivisionError:
        return False
    except (KeyError, SyntaxError) as error:
        raise UsageError(f"tankrun cannot check the size {formula}.\nCompile the model for fixed shapes.") from error


@functools.cache
def names_in(formula: str) -> frozenset[str]:
    nodes = list(ast.walk(parse(formula)))
    functions = [node.func for node in nodes if isinstance(node, ast.Call)]
    return frozenset(node.id for node in nodes if isinstance(node, ast.Name) and node not in functions)


@functools.cache
def parse(formula: str) -> ast.expr:
    return ast.parse(formula, mode="eval").body
