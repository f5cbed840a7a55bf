"""Imports a model that tankrun cannot translate with IREE's own ONNX importer, at the example's shapes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx
from iree.compiler import ir
from iree.compiler.extras import onnx_importer
from onnx import ModelProto, helper

from runner.core.interface.arrays import Array
from runner.core.interface.signature import IndexRange, TensorSpec
from runner.frontend.mlir_program import MlirProgram
from runner.frontend.onnx import divisions
from runner.frontend.onnx.file import upgraded
from runner.frontend.onnx.reference import OnnxReference
from runner.frontend.ports import Example, Port, signature_of

# IREE knows few ops in their older forms.
_OLDEST_OPSET = 17


def imported(
    ports: Sequence[Port], example: Example, reference: OnnxReference, results: Sequence[Array]
) -> MlirProgram:
    """Returns the model as an MLIR program. `results` are the reference's outputs for the example."""
    model = _with_types(upgraded(reference.model, _OLDEST_OPSET), example, results)
    declared = [*model.graph.output]
    if guards := divisions.guard(model.graph):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    inputs = [
        replace(TensorSpec.of(port.name, array), indexes=IndexRange(-port.rows, port.rows) if port.rows else None)
        for port, array in zip(ports, example.arrays.values(), strict=True)
    ]
    outputs = [TensorSpec.of(item.name, array) for item, array in zip(declared, results, strict=True)]
    signature = replace(signature_of(inputs, outputs, example.fills), guards=guards)
    return MlirProgram(mlir_of(model), signature, [*example.arrays.values()], reference)


def mlir_of(model: ModelProto) -> str:
    with ir.Context() as context:
        context.enable_multithreading(False)  # Its thread pool would outlive the build in the user's process.
        info = onnx_importer.ModelInfo(model)
        module = info.create_module(context=context).operation
        onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
        module.verify()
        return str(module.get_asm())


def _with_types(original: ModelProto, example: Example, results: Sequence[Array]) -> ModelProto:
    """Infers every shape afresh, because IREE trusts a declared size even if other input values would change it."""
    model = ModelProto()
    model.CopyFrom(original)
    graph = model.graph
    graph.name = "main"
    model.ir_version = max(model.ir_version, 4)  # From version 4 on, a weight need not be an input too.
    del graph.input[:], graph.value_info[:]
    graph.input.extend(_described(name, array, array.shape) for name, array in example.arrays.items())
    for output, array in zip(graph.output, results, strict=True):
        output.CopyFrom(_described(output.name, array, [None] * array.ndim))
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def _described(name: str, array: Array, shape: Sequence[int | None]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)
