"""Turns a portable program back into a PyTorch module, so that it can be rewritten for this machine's kernels.

Its MLIR has one op for each node of the graph that it came from, and each is run as the ATen op that it names.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from iree.compiler import ir
from iree.compiler.extras import fx_importer

from runner.core.interface import mlir_attributes
from runner.core.interface.arrays import Array, to_torch
from runner.core.interface.signature import Signature
from runner.core.interface.sizes import evaluate, names_in
from runner.graph.nodes import ASSERTION, attributed_to

_SYMBOLIC: Mapping[str, Callable[..., Any]] = {
    "min": lambda *sizes: functools.reduce(torch.sym_min, sizes),
    "max": lambda *sizes: functools.reduce(torch.sym_max, sizes),
    "float": torch.sym_float,
    "sqrt": torch.sym_sqrt,
    "pow": pow,
}
_IDENTITIES = ("arith.index_cast", "torch.prim.NumToTensor.Scalar", "torch.aten.Bool.Tensor")
_ENUMERATIONS: Mapping[str, Mapping[Any, int]] = {
    "ScalarType": fx_importer.TORCH_DTYPE_TO_INT,
    "Layout": fx_importer.TORCH_LAYOUT_TO_INT,
    "MemoryFormat": fx_importer.TORCH_MEMORY_FORMAT_TO_INT,
}


@dataclass(frozen=True)
class _Instruction:
    function: Callable[..., Any]
    operands: tuple[int, ...]
    results: tuple[int, ...]
    module: str | None


class Lifted(torch.nn.Module):
    def __init__(self, text: str, weights: Mapping[str, Array], signature: Signature) -> None:
        """Raises ValueError for MLIR that is not a portable program."""
        super().__init__()
        self.training, self._signature = False, signature
        for name, array in weights.items():
            self.register_buffer(name, to_torch(array))
        try:
            with ir.Context() as context:
                context.enable_multithreading(False)
                self._steps, self._results = self._read(ir.Module.parse(text), text.split("\n"))
        except (ir.MLIRError, LookupError, AttributeError) as error:
            raise ValueError(str(error).strip().splitlines()[-1]) from error

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # The graph has only the branches that the original took on its sizes, so their conditions must still hold.
        pairs = zip(self._signature.inputs, tensors, strict=True)
        sizes = {
            size: x.shape[axis] for spec, x in pairs for axis, size in enumerate(spec.shape) if isinstance(size, str)
        }
        for condition in self._signature.sizes.conditions:
            torch._check(evaluate(condition, sizes, _SYMBOLIC))

        values: dict[int, Any] = dict(enumerate(tensors))
        last_use = {operand: n for n, step in enumerate(self._steps) for operand in step.operands}
        for n, step in enumerate(self._steps):
            with attributed_to(step.module):
                result = step.function(*(values[operand] for operand in step.operands))
            values.update(zip(step.results, [result] if len(step.results) == 1 else result, strict=True))
            for operand in {*step.operands} - {*self._results}:
                if last_use[operand] == n:
                    del values[operand]
        return tuple(values[result] for result in self._results)

    def _read(self, module: Any, lines: Sequence[str]) -> tuple[list[_Instruction], tuple[int, ...]]:
        symbols = ir.SymbolTable(module.operation)
        block = symbols["main"].regions[0].blocks[0]
        numbers = {argument: n for n, argument in enumerate(block.arguments)}
        steps = []
        for op in (item.operation for item in block.operations):
            operands = tuple(numbers[operand] for operand in op.operands)
            if op.name == "func.return":
                break
            results = tuple(numbers.setdefault(result, len(numbers)) for result in op.results)
            line = lines[op.location.start_line - 1] if isinstance(op.location, ir.FileLineColLoc) else ""
            steps.append(_Instruction(self._function(op, symbols), operands, results, mlir_attributes.split(line)[1]))
        return steps, operands

    def _function(self, op: Any, symbols: Any) -> Callable[..., Any]:
        name = op.attributes["name"].value if op.name == "torch.operator" else op.name
        if name.startswith("torch.constant."):
            constant = None if name.endswith(".none") else op.attributes["value"].value
            return lambda: torch.device(constant or "") if name.endswith(".device") else constant
        if name.startswith("torch_c.") or name in _IDENTITIES:
            return lambda value: value
        match name:
            case "torch.prim.ListConstruct":
                return lambda *items: list(items)
            case "torch.prim.ListUnpack":
                return (lambda items: items[0]) if len(op.results) == 1 else tuple
            case "torch.runtime.assert":
                message = op.attributes["message"].value
                return lambda condition: ASSERTION(condition, message) or ()
            case "util.global.load":
                return functools.partial(getattr, self, op.attributes["global"].value.removeprefix("weight."))
            case "tensor.dim":
                return torch.Tensor.size
            case "flow.tensor.reshape":
                return functools.partial(_reshape, tuple(ir.RankedTensorType(op.result.type).shape))
            case "func.call":
                formula = symbols[op.attributes["callee"].value].attributes[mlir_attributes.FORMULA_ATTRIBUTE].value
                names = sorted(names_in(formula))
                return lambda *sizes: evaluate(formula, dict(zip(names, sizes, strict=True)), _SYMBOLIC)
        dialect, namespace, packet, *overload = name.split(".")
        if dialect != "torch" or namespace not in ("aten", "prims"):
            raise LookupError(f"it has the op {name}")
        overloads = getattr(getattr(torch.ops, namespace), packet)
        return functools.partial(_call, getattr(overloads, overload[0] if overload else "default"))


def _reshape(sizes: Sequence[int], x: torch.Tensor, *dynamic: int) -> torch.Tensor:
    """Reshapes `x` to `sizes`, taking the dynamic (negative) ones from the end of `dynamic`."""
    rest = list(dynamic)
    return x.reshape([size if size >= 0 else rest.pop() for size in reversed(sizes)][::-1])


def _call(op: Any, *values: Any) -> Any:
    positional, keywords = [], {}
    for parameter, value in zip(op._schema.arguments, values, strict=True):
        kind = str(parameter.real_type).removeprefix("Optional[").removesuffix("]")
        members = (member for member, number in _ENUMERATIONS.get(kind, {}).items() if number == value)
        argument = next(members, value)
        if parameter.kwarg_only:
            keywords[parameter.name] = argument
        else:
            positional.append(argument)
    return op(*positional, **keywords)
