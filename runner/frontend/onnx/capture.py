"""Captures an ONNX file as a program, with tankrun's translation if possible and otherwise with IREE's importer."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from runner.core.interface.arrays import Array, to_numpy, to_torch
from runner.core.interface.signature import Signature
from runner.core.options.table import Options
from runner.errors import ModelError, summarize, warn
from runner.frontend import program
from runner.frontend.arguments import Arguments
from runner.frontend.dynamic import OpenAxis
from runner.frontend.mlir_program import MlirProgram
from runner.frontend.onnx import cut_points, file, noise, unrounding
from runner.frontend.onnx.module import OnnxModule
from runner.frontend.onnx.reference import OnnxReference
from runner.frontend.onnx.values import Untranslatable
from runner.frontend.ports import UNNAMED, Example, Port, example_for, signature_of

_BLOCKED_LAYOUT = "com.microsoft.nchwc"

_Axes = dict[str, dict[int, Any]]


def capture(path: Path, arguments: Arguments, options: Options) -> program.Program | MlirProgram:
    model = file.read(path)
    if any(node.domain == _BLOCKED_LAYOUT for node in model.graph.node):
        raise ModelError(
            f"ONNX Runtime has saved {path} for one processor, with ops of the domain {_BLOCKED_LAYOUT}.\n"
            "Give the original file, or save it at the level ORT_ENABLE_EXTENDED."
        )
    ports, names = file.ports_of(model.graph), [item.name for item in model.graph.output]
    example = example_for(ports, arguments, options)
    arrays, is_random = dict(example.arrays), noise.is_drawn_by(model)
    if is_random:
        model, arrays[noise.KEY] = noise.seeded(model), noise.first_key(options.seed)
    reference = OnnxReference(path, model, list(arrays), is_edited=unrounding.apply(model.graph) or is_random)
    is_dynamic = options.dynamic or bool(arguments.dynamic_shapes)
    free = {noise.KEY, *(port.name for port in ports if is_dynamic and _has_open_axes(port))}
    try:
        module = OnnxModule(model, arrays, is_dynamic=is_dynamic, free=free)
        # A first run finds the inputs to fix, the sizes that depend on data, and any op that has no translation.
        with torch.no_grad():
            results = module.forward(**{name: to_torch(array.copy()) for name, array in arrays.items()})
    except Untranslatable as cause:
        if is_dynamic or is_random:
            reference([*arrays.values()])
            remedy = (
                "Export it without that op."
                if is_random
                else "Without it, shapes cannot be dynamic. Compile for fixed ones."
            )
            raise ModelError(f"{_cannot_translate(cause)}\n{remedy}") from cause
        return _through_iree(ports, example, reference, cause)
    if options.verify:
        translated = [to_numpy(x) for x in (results if isinstance(results, tuple) else [results])]
        if cut_points.are_needed(translated, reference([*arrays.values()])):
            module.cut_points = cut_points.find(module, reference, arrays)
    dynamic_shapes = arguments.dynamic_shapes
    if dynamic_shapes is None and options.dynamic:
        if not any(map(_has_open_axes, ports)) and not module.site.found.examples:
            warn("--dynamic has no effect, because the model's inputs have fixed shapes.")
        dynamic_shapes = _dynamic_axes(ports, module.fixed)
    call = Arguments((), arrays, example.fills, frozenset(module.fixed))

    def trace(axes: Any) -> program.Program:
        return program.capture(
            module.forward, replace(call, dynamic_shapes=axes), options, reference, module.site.found
        )

    is_automatic = dynamic_shapes and not arguments.dynamic_shapes
    captured = _with_open_axes(trace, dynamic_shapes, arrays) if is_automatic else trace(dynamic_shapes)
    signature = captured.signature
    outputs = (
        replace(spec, name=name) for spec, name in zip(signature.outputs, names + [noise.KEY] * is_random, strict=True)
    )
    signature = replace(signature, positional=tuple(example.arrays), outputs=tuple(outputs))
    captured = replace(captured, with_cut_points=reference.exposing(module.cut_points) if module.cut_points else None)
    return replace(captured, signature=_with_key_as_state(signature) if is_random else signature)


def _with_open_axes(
    trace: Callable[[_Axes], program.Program], axes: _Axes, example: Mapping[str, Array]
) -> program.Program:
    """Traces with these axes dynamic, except for those that the graph needs to be 1.

    An axis that is broadcast cannot be traced at any other size. Any other such axis can, but PyTorch keeps it symbolic
    in some shapes and not in others, and equal shapes then look different.
    """

    def without(ones: Collection[tuple[str, int]]) -> _Axes:
        return {name: {n: own for n, own in dims.items() if (name, n) not in ones} for name, dims in axes.items()}

    try:
        signature = (traced := trace(axes)).signature
    except ModelError:
        if not (ones := {(name, n) for name, dims in axes.items() for n in dims if example[name].shape[n] == 1}):
            raise
        return trace(without(ones))
    sizes = ((spec.name, n, size) for spec in signature.inputs for n, size in enumerate(spec.shape))
    ones = {(name, n) for name, n, size in sizes if f"{size} == 1" in signature.sizes.conditions}
    return trace(without(ones)) if ones else traced


def _with_key_as_state(signature: Signature) -> Signature:
    """Hides the noise's key, which is the last input and the last output, from the caller."""
    visible = signature_of(signature.inputs[:-1], signature.outputs[:-1], signature.fills)
    return replace(signature, arguments=visible.arguments, result=visible.result, state=(noise.KEY,))


def _has_open_axes(port: Port) -> bool:
    return port.shape is None or any(isinstance(size, str) for size in port.shape)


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


def _dynamic_axes(ports: Sequence[Port], fixed: set[str]) -> _Axes:
    """Returns the `dynamic_shapes` of the inputs. The graph decides which open axes are equal, and which are fixed."""
    return {
        port.name: {
            axis: OpenAxis(None if size == UNNAMED else size)
            for axis, size in enumerate(port.shape or ())
            if isinstance(size, str)
        }
        for port in ports
        if port.name not in fixed
    }
