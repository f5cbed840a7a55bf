"""Finds where a model magnifies rounding errors so much that no two runtimes give the same outputs.

A vocoder may take the phase of a spectrum that holds only rounding noise, and feed that to a network. Such a model is
verified in parts. It gets a cut point at each operand of an op that magnifies errors. There, the values so far are
compared with ONNX Runtime's, and the run then goes on from ONNX Runtime's values.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from runner.core.interface.arrays import Array, to_numpy, to_torch
from runner.frontend.onnx.module import OnnxModule
from runner.frontend.onnx.reference import OnnxReference
from runner.frontend.onnx.schedule import ScheduledNode
from runner.frontend.onnx.values import OnnxValue
from runner.runtime.verify.compare import compare

# These ops have a pole or a jump, or lose the leading digits of a large operand.
_SENSITIVE = {"Div", "Reciprocal", "Log", "Sin", "Cos", "Tan", "Mod", "Floor", "Ceil", "Round", "Sign"}
_LARGE_ERROR, _NOTABLE_ERROR, _MAGNIFICATION = 1e-2, 1e-4, 100
# Each cut point ends a stage. A model that needs more rounds its values on purpose, and has other tolerances.
_MOST = 8


def are_needed(translated: Sequence[Array], original: Sequence[Array]) -> bool:
    return any(_error(*pair) > _LARGE_ERROR for pair in zip(translated, original, strict=True))


@torch.no_grad()
def find(module: OnnxModule, reference: OnnxReference, inputs: Mapping[str, Array]) -> tuple[str, ...]:
    """Runs the translation beside ONNX Runtime, and returns the names of the tensors that need a cut point."""
    nodes = [step.node for step in module.steps if step.node.op_type in _SENSITIVE]
    computed = {name for step in module.steps for name in step.node.output}
    names = sorted(computed & {name for node in nodes for name in (*node.input, *node.output)})
    exposed = reference.exposing(names)([*inputs.values()])[len(reference.model.graph.output) :]
    theirs, found = dict(zip(names, exposed, strict=True)), list[str]()
    scope = module.scope_for({name: to_torch(array.copy()) for name, array in inputs.items()})

    def error_of(name: str) -> float:
        return _error(to_numpy(scope.values[name].tensor), theirs[name]) if name in theirs else 0

    def magnified_operands(step: ScheduledNode) -> list[str]:
        scope.execute(replace(step, last_reads=frozenset()))
        if (error := error_of(step.node.output[0])) < _NOTABLE_ERROR:
            return []
        before = {name: own for name in step.node.input if (own := error_of(name))}
        return [*before] if error > _MAGNIFICATION * max(before.values(), default=0) else []

    for step in module.steps:
        for name in magnified_operands(step) if step.node.op_type in _SENSITIVE else ():
            scope.values[name] = OnnxValue.of_tensor(to_torch(theirs[name].copy()))
            found.append(name)
        scope.execute(step)
    return tuple(sorted(found)) if len(found) <= _MOST else ()


def _error(actual: Array, expected: Array) -> float:
    return compare("", actual, expected).relative_error or 0
