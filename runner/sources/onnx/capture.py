"""From an ONNX file to a program: our translation if there is one, else IREE's."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from runner.errors import ModelError, UsageError, summarize, warn
from runner.interface.arrays import to_torch
from runner.options import Options
from runner.sources import program
from runner.sources.module import MlirProgram
from runner.sources.onnx import file
from runner.sources.onnx.module import OnnxModule
from runner.sources.onnx.reference import Reference
from runner.sources.onnx.values import Untranslatable
from runner.sources.ports import UNNAMED, Example, Port, example_for, renamed
from runner.sources.source import Arguments


def capture(path: Path, arguments: Arguments, options: Options) -> program.Program | MlirProgram:
    model = file.read(path)
    ports = file.ports_of(model.graph)
    example = example_for(ports, arguments, options)
    reference = Reference(path, model, list(example.arrays))
    try:
        module = OnnxModule(model, example.arrays)
        # A first run finds the inputs that must be fixed, and any op that has no translation.
        with torch.no_grad():
            module(*(to_torch(array.copy()) for array in example.arrays.values()))
    except Untranslatable as gap:
        if options.dynamic or arguments.dynamic_shapes:
            reference([*example.arrays.values()])
            raise ModelError(f"{_lacking(gap)}\nWithout it, shapes cannot be dynamic. Compile for fixed ones.") from gap
        return _through_iree(ports, example, reference, gap)
    flat = Arguments(
        tuple(example.arrays.values()),
        fixed=frozenset(f"arg{n}" for n, name in enumerate(example.arrays) if name in module.fixed),
        dynamic_shapes=_dynamic_shapes(ports, arguments.dynamic_shapes, options),
    )
    captured = program.capture(module, flat, options, reference)
    return replace(captured, signature=renamed(captured.signature, example, [out.name for out in model.graph.output]))


def _through_iree(ports: Sequence[Port], example: Example, reference: Reference, gap: Untranslatable) -> MlirProgram:
    from runner.sources.onnx.imported import imported

    results = reference([*example.arrays.values()])  # If it fails too, the inputs or the model are at fault.
    try:
        result = imported(ports, example, reference, results)
    except Exception as error:
        raise ModelError(
            f"{_lacking(gap)}\nNor can IREE import the model: {summarize(error)}\nExport it without that op."
        ) from error
    warn(f"{_lacking(gap)} The model goes through IREE's importer, without tankrun's kernels.")
    return result


def _lacking(gap: Untranslatable) -> str:
    return f"tankrun cannot translate {str(gap).removesuffix('.')}."


def _dynamic_shapes(ports: Sequence[Port], given: Any, options: Options) -> Any:
    """The caller's, in the order of the inputs, or with --dynamic the graph's own open axes."""
    if isinstance(given, Mapping):
        if unknown := given.keys() - {port.name for port in ports}:
            raise UsageError(f"dynamic_shapes names `{min(unknown)}`, which is not an input of the model.")
        return tuple(given.get(port.name) for port in ports)
    if given is not None or not options.dynamic:
        return given
    axes = tuple(
        {axis: _dimension(size, axis) for axis, size in enumerate(port.shape or ()) if isinstance(size, str)} or None
        for port in ports
    )
    if not any(axes):
        raise UsageError("The model's inputs have fixed shapes.\nLeave out --dynamic, or export it with dynamic axes.")
    return axes


def _dimension(name: str, axis: int) -> str:
    return f"axis{axis}" if name == UNNAMED else re.sub(r"\W+|^(?=\d)", "_", name)
