"""Emits MLIR that computes a formula of dynamic sizes, for the host and for kernels alike."""

from __future__ import annotations

import ast
import functools
import struct
from collections.abc import Callable

from runner.core.interface.sizes import parse
from runner.errors import BuildError

INDEX, FLOAT = "index", "f64"

Typed = tuple[str, str]
"""Pairs an SSA value's name with its type."""

_ON_INDICES = {
    "Add": "arith.addi",
    "Sub": "arith.subi",
    "Mult": "arith.muli",
    "FloorDiv": "arith.floordivsi",
    "min": "arith.minsi",
    "max": "arith.maxsi",
}
_ON_FLOATS = {
    "Add": "arith.addf",
    "Sub": "arith.subf",
    "Mult": "arith.mulf",
    "Div": "arith.divf",
    "min": "arith.minimumf",
    "max": "arith.maximumf",
    "Pow": "math.powf",
    "pow": "math.powf",
    "sqrt": "math.sqrt",
    "log2": "math.log2",
    "floor": "math.floor",
    "ceil": "math.ceil",
    "round": "math.round",
}
_TO_INTEGERS = ("floor", "ceil", "round", "trunc")


class Formulas:
    """Builds straight-line code in which the dimension `d` is the value `%d`. Nothing is computed twice."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.dimensions: set[str] = set()
        self._op: Callable[[str], str] = functools.cache(self._append)

    def compute(self, formula: str) -> Typed:
        return self._walk(parse(formula))

    def _walk(self, node: ast.expr) -> Typed:
        match node:
            case ast.Constant(value=int() as number):
                return self._op(f"arith.constant {number} : {INDEX}"), INDEX
            case ast.Constant(value=float() as number):
                return self._op(f"arith.constant 0x{struct.pack('>d', number).hex()} : {FLOAT}"), FLOAT
            case ast.Name(id=name):
                self.dimensions.add(name)
                return f"%{name}", INDEX
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return self._apply("Sub", self.compute("0"), self._walk(operand))
            case ast.BinOp(left=left, op=ast.Mod(), right=right):
                a, b = self._walk(left), self._walk(right)
                return self._apply("Sub", a, self._apply("Mult", self._apply("FloorDiv", a, b), b))
            case ast.BinOp(left=left, op=op, right=right):
                return self._apply(type(op).__name__, self._walk(left), self._walk(right))
            case ast.Call(func=ast.Name(id="min" | "max" as name), args=args):
                return functools.reduce(functools.partial(self._apply, name), map(self._walk, args))
            case ast.Call(func=ast.Name(id=name), args=args):
                return self._apply(name, *map(self._walk, args))
        raise BuildError(f"the size {ast.unparse(node)} cannot be computed in the program")

    def _apply(self, function: str, *operands: Typed) -> Typed:
        if function in _ON_INDICES and all(kind == INDEX for _, kind in operands):
            return self._op(f"{_ON_INDICES[function]} {', '.join(name for name, _ in operands)} : {INDEX}"), INDEX
        result = ", ".join(map(self._as_float, operands))
        if function in _ON_FLOATS:
            result = self._op(f"{_ON_FLOATS[function]} {result} : {FLOAT}")
        elif function not in ("float", "trunc"):
            raise BuildError(f"a size that uses {function} cannot be computed in the program")
        if function not in _TO_INTEGERS:
            return result, FLOAT
        return self._op(f"arith.index_cast {self._op(f'arith.fptosi {result} : {FLOAT} to i64')} : i64 to index"), INDEX

    def _as_float(self, operand: Typed) -> str:
        name, kind = operand
        if kind == FLOAT:
            return name
        return self._op(f"arith.sitofp {self._op(f'arith.index_cast {name} : index to i64')} : i64 to {FLOAT}")

    def _append(self, text: str) -> str:
        self.lines.append(f"%size{len(self.lines)} = {text}")
        return f"%size{len(self.lines) - 1}"
