"""Captures an ONNX file as a program, with tankrun's translation if possible and otherwise with IREE's importer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from runner.core.interface.arrays import to_torch
from runner.core.options.table import Options
from runner.errors import ModelError, UsageError, summarize, warn
from runner.frontend import program
from runner.frontend.arguments import Arguments
from runner.frontend.mlir_program import MlirProgram
from runner.frontend.onnx import file
from runner.frontend.onnx.module import OnnxModule
from runner.frontend.onnx.reference import OnnxReference
from runner.frontend.onnx.values import Untranslatable
from runner.frontend.ports import UNNAMED, Example, Port, example_for


def capture(path: Path, arguments: Arguments, options: Options) -> program.Program | MlirProgram:
    model = file.read(path)
    ports = file.ports_of(model.graph)
    example = example_for(ports, arguments, options)
    reference = OnnxReference(path, model, list(example.arrays))
    try:
        module = OnnxModule(model, example.arrays)
        # A first run finds the inputs that must be fixed, and any op that has no translation.
        with torch.no_grad():
            module.forward(**{name: to_torch(array.copy()) for name, array in example.arrays.items()})
    except Untranslatable as cause:
        if options.dynamic or arguments.dynamic_shapes:
            reference([*example.arrays.values()])
            remedy = "Without it, shapes cannot be dynamic. Compile for fixed ones."
            raise ModelError(f"{_cannot_translate(cause)}\n{remedy}") from cause
        return _through_iree(ports, example, reference, cause)
    dynamic_shapes = arguments.dynamic_shapes
    if dynamic_shapes is None and options.dynamic:
        dynamic_shapes = _dynamic_axes(ports, module.fixed)
    call = Arguments((), example.arrays, example.fills, frozenset(module.fixed), dynamic_shapes)
    captured = program.capture(module.forward, call, options, reference)
    signature = captured.signature
    outputs = (replace(spec, name=item.name) for spec, item in zip(signature.outputs, model.graph.output, strict=True))
    return replace(captured, signature=replace(signature, positional=tuple(example.arrays), outputs=tuple(outputs)))


def _through_iree(
    ports: Sequence[Port], example: Example, reference: OnnxReference, cause: Untranslatable
) -> MlirProgram:
    from runner.frontend.onnx.imported import imported

    results = reference([*example.arrays.values()])  # If it fails too, the inputs or the model are at fault.
    try:
        result = imported(ports, example, reference, results)
    except Exception as error:
        raise ModelError(
            f"{_cannot_translate(cause)}\nNor can IREE import the model: {summarize(error)}\nExport it without that op."
        ) from error
    warn(f"{_cannot_translate(cause)} The model goes through IREE's importer, without tankrun's kernels.")
    return result


def _cannot_translate(cause: Untranslatable) -> str:
    return f"tankrun cannot translate {str(cause).removesuffix('.')}."


def _dynamic_axes(ports: Sequence[Port], fixed: set[str]) -> dict[str, dict[int, Any]]:
    """Returns the `dynamic_shapes` of the inputs. Axes of one name are one dimension, and unnamed ones are inferred."""
    axes = {
        port.name: {
            axis: torch.export.Dim.AUTO if size == UNNAMED else size
            for axis, size in enumerate(port.shape or ())
            if isinstance(size, str)
        }
        for port in ports
        if port.name not in fixed
    }
    if not any(axes.values()):
        raise UsageError("The model's inputs have fixed shapes.\nLeave out --dynamic, or export it with dynamic axes.")
    return axes
