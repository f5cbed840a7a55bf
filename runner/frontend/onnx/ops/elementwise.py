"""Translates arithmetic, logic and activations."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.frontend.onnx.ops.creation import refuse_random
from runner.frontend.onnx.ops.table import Operand, op
from runner.frontend.onnx.values import FOUR_BIT, OnnxValue, Untranslatable, torch_dtype


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def translation(x: Tensor) -> Tensor:
        return function(x)

    return translation


def _binary(function: Callable[[Tensor, Any], Tensor], commutes: bool = False) -> Callable[..., Tensor]:
    """Translates a binary op. A literal is passed as a Python number, which is the form that the passes match."""

    def translation(a: OnnxValue, b: OnnxValue) -> Tensor:
        if commutes and a.number(len(b.shape)) is not None:
            a, b = b, a
        number = b.number(len(a.shape))
        return function(a.tensor, b.tensor if number is None else number)

    return translation


def _variadic(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def translation(*tensors: Tensor) -> Tensor:
        return functools.reduce(function, tensors)

    return translation


def _divide(a: Tensor, b: Operand) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def _power(base: Tensor, exponent: Operand) -> Tensor:
    """Computes a power in the base's dtype, whatever the exponent's dtype is."""
    if not base.is_floating_point():
        # A float64 power of whole numbers may fall just short of the whole number that it should be.
        exact = _power(base.double(), exponent)
        is_whole = not (exponent.is_floating_point() if isinstance(exponent, Tensor) else exponent % 1)
        return (torch.where(exact.abs() < 1, 0, exact.round()) if is_whole else exact).to(base.dtype)
    return base ** (exponent.to(base.dtype) if isinstance(exponent, Tensor) else exponent)


def _sign(x: Tensor) -> Tensor:
    """Returns the sign, but keeps NaN as ONNX Runtime does. `torch.sign` would return 0 for it."""
    return torch.where(x > 0, 1, torch.where(x < 0, -1, x)) if x.dtype.is_signed else x.clamp(max=1)


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": lambda x: x.abs() if x.dtype.is_signed else x,
    "Acos": torch.acos,
    "Acosh": torch.acosh,
    "Asin": torch.asin,
    "Asinh": torch.asinh,
    "Atan": torch.atan,
    "Atanh": torch.atanh,
    "BitwiseNot": torch.bitwise_not,
    "Ceil": torch.ceil,
    "Cos": torch.cos,
    "Cosh": torch.cosh,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expm1": torch.expm1,
    "Floor": torch.floor,
    "HardSwish": functional.hardswish,
    "IsNaN": torch.isnan,
    "Log": torch.log,
    "Log1p": torch.log1p,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Round": torch.round,
    "Sigmoid": torch.sigmoid,
    "Sign": _sign,
    "Sin": torch.sin,
    "Sinh": torch.sinh,
    "Softplus": functional.softplus,
    "Sqrt": torch.sqrt,
    "Tan": torch.tan,
    "Tanh": torch.tanh,
}
_N_ARY = {
    "Add": _binary(operator.add, commutes=True),
    "Sub": _binary(operator.sub),
    "Mul": _binary(operator.mul, commutes=True),
    "Div": _binary(_divide),
    "Pow": _binary(_power),
    "Equal": _binary(operator.eq, commutes=True),
    "Greater": _binary(operator.gt),
    "GreaterOrEqual": _binary(operator.ge),
    "Less": _binary(operator.lt),
    "LessOrEqual": _binary(operator.le),
    "And": _variadic(torch.logical_and),
    "Or": _variadic(torch.logical_or),
    "Xor": _variadic(torch.logical_xor),
    "BitwiseAnd": _variadic(torch.bitwise_and),
    "BitwiseOr": _variadic(torch.bitwise_or),
    "BitwiseXor": _variadic(torch.bitwise_xor),
    "Max": _variadic(torch.maximum),
    "Min": _variadic(torch.minimum),
    "Sum": _variadic(torch.add),
}
for _name, _function in ({name: _unary(function) for name, function in _UNARY.items()} | _N_ARY).items():
    op(_name)(_function)


@op("Mean")
def mean(*tensors: Tensor) -> Tensor:
    return functools.reduce(torch.add, tensors) / len(tensors)


@op("Mod")
def mod(a: Tensor, b: Operand, *, fmod: int = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@op("BitShift")
def shift(x: Tensor, counts: Tensor, *, direction: str) -> Tensor:
    return x << counts if direction == "LEFT" else x >> counts


@op("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


@op("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    wanted = [x == side for side, detect in ((-math.inf, detect_negative), (math.inf, detect_positive)) if detect]
    return functools.reduce(torch.logical_or, wanted, torch.zeros_like(x, dtype=torch.bool))


@op("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """Ignores `saturate` and `round_mode`, which only concern float8. That type has no translation."""
    if torch_dtype(to) in FOUR_BIT:
        raise Untranslatable("a conversion to 4 bits has no translation")
    return x.to(torch_dtype(to))


@op("Clip")
def clip(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    if not isinstance(min, Tensor) and not isinstance(max, Tensor):
        return x if min is None and max is None else x.clamp(min, max)
    if min is not None:
        x = torch.maximum(x, min) if isinstance(min, Tensor) else x.clamp(min=min)
    if max is not None:
        x = torch.minimum(x, max) if isinstance(max, Tensor) else x.clamp(max=max)
    return x


@op("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return functional.gelu(x, approximate=approximate)


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return functional.leaky_relu(x, alpha)


@op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (x * alpha + beta).clamp(0, 1)


@op("Dropout", folds=False)
def dropout(
    x: Tensor, ratio: OnnxValue | float = 0.5, training_mode: bool = False, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    if training_mode and (ratio.known.item() if isinstance(ratio, OnnxValue) else ratio):
        refuse_random()
    return x, torch.ones_like(x, dtype=torch.bool)
