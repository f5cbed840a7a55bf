"""Registers each op's translation, and passes a node's inputs and attributes to that function.

Inputs go by position and attributes by name, so one function serves an op whose attribute became an input in a
later opset. A parameter's annotation says what an input arrives as:

    Tensor                  a tensor of the traced program
    Operand                 a Python number if it is a literal scalar, else a tensor
    OnnxValue               the value itself, unconverted
    int, float, list[...]   numbers, which must be known while tracing

A function that names `opset`, `outputs` or `site` is given the graph's opset, the node's number of outputs, or its
`Site`.
"""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import UnionType
from typing import Any, TypeAlias, TypeVar

from torch import Tensor

from runner.frontend.onnx.values import OnnxSequence, OnnxValue, Untranslatable

Operand: TypeAlias = Tensor | float
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Op:
    function: Callable[..., Any]
    folds: bool
    """If this is set, ONNX's own evaluator may stand in for the function when every input is known."""

    def call(
        self, inputs: Sequence[OnnxValue | None], attributes: Mapping[str, Any], **context: object
    ) -> list[OnnxValue]:
        parameters = self._parameters
        takes_any = any(item.kind == item.VAR_KEYWORD for item in parameters.values())
        if not takes_any and (unknown := [name for name in attributes if name not in parameters]):
            raise Untranslatable(f"the attribute `{unknown[0]}` has no translation")
        keywords = {**{name: value for name, value in context.items() if name in parameters}, **attributes}
        positional = [item for item in parameters.values() if item.kind <= item.VAR_POSITIONAL]
        arguments = []
        for position, value in enumerate(inputs):
            parameter = positional[min(position, len(positional) - 1)]
            if position >= len(positional) and parameter.kind != parameter.VAR_POSITIONAL:
                if value is not None:
                    raise Untranslatable(f"its input {position} has no translation")
                continue
            if value is not None:
                arguments.append(_convert(value, parameter.annotation))
            else:
                arguments.append(None if parameter.default is parameter.empty else parameter.default)
        results = self.function(*arguments, **keywords)
        results = results if isinstance(results, tuple | list) else [results]
        return [result if isinstance(result, OnnxValue) else OnnxValue.of_tensor(result) for result in results]

    @functools.cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function, eval_str=True).parameters


TABLE: dict[str, Op] = {}


def op(*names: str, folds: bool = True) -> Callable[[F], F]:
    def register(function: F) -> F:
        TABLE.update(dict.fromkeys(names, Op(function, folds)))
        return function

    return register


def _convert(value: OnnxValue, annotation: Any) -> Any:
    kinds = typing.get_args(annotation) if typing.get_origin(annotation) in (UnionType, typing.Union) else (annotation,)
    if OnnxValue in kinds or OnnxSequence in kinds:
        return value
    if Tensor in kinds:
        number = value.number() if float in kinds else None
        return value.tensor if number is None else number
    numbers = value.known.reshape(-1).tolist()
    if any(typing.get_origin(kind) is list for kind in kinds):
        return numbers
    (number,) = numbers
    return number
