"""Hands one node that has no translation to IREE's ONNX importer, so that the rest of the model keeps our kernels.

The node becomes a model of its own. ONNX Runtime runs that wherever the graph is run in PyTorch.
"""

from __future__ import annotations

import base64
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import ModelProto, NodeProto, helper, numpy_helper
from torch import Tensor

from runner.core import process, toolchain
from runner.core.interface.arrays import Array, to_numpy, to_torch
from runner.errors import RunnerError, summarize
from runner.frontend.onnx import imported
from runner.frontend.onnx.reference import OnnxReference
from runner.frontend.onnx.values import OnnxValue, Untranslatable, element_type, torch_dtype
from runner.graph.ops import foreign

_TIMEOUT_S = 120


def call(node: NodeProto, inputs: Sequence[OnnxValue | None], opsets: Mapping[str, int]) -> list[OnnxValue]:
    """Returns the node's results. It fixes sizes, and then small inputs, only if their shapes are unknown otherwise."""
    given = {name: value for name, value in zip(node.input, inputs, strict=True) if value}
    if not onnx.defs.has(node.op_type, node.domain):
        raise Untranslatable("an unknown op")
    for fixes_sizes, fixes_values in ((False, False), (True, False), (True, True)):
        known = {name: x for name, x in given.items() if x.literal is not None or (fixes_values and x.is_knowable)}
        constants = {name: x.assumed for name, x in known.items() if x.assumed.dtype != object}
        tensors = {name: _widened(value.tensor) for name, value in given.items() if name not in constants}
        sizes = {str(size): size for x in tensors.values() for size in x.shape if not isinstance(size, int)}
        model = _model_of(node, tensors, constants, opsets, fixes_sizes)
        if not tensors:
            return [OnnxValue.of_array(array) for array in _results(_serialized(model), [])]
        if None not in (shapes := [_shape_of(item, sizes) for item in model.graph.output]):
            break
    else:
        raise Untranslatable("ONNX cannot infer the shapes of its results")
    narrow = next((x.dtype for x in given.values() if x.dtype.is_floating_point and x.dtype.itemsize < 4), None)
    results = []
    for n, (item, shape) in enumerate(zip(model.graph.output, shapes, strict=True)):
        dtype, text = torch_dtype(item.type.tensor_type.elem_type), _serialized(model)
        result = foreign.FOREIGN([*tensors.values()], shape, dtype, text, _as_mlir(text), n)
        results.append(OnnxValue.of_tensor(result.to(narrow) if narrow and dtype == torch.float32 else result))
    return [results.pop(0) if name else OnnxValue.of_items([], [0]) for name in node.output]


@torch.library.impl(foreign.NAME, "cpu")
def _run(inputs: Sequence[Tensor], shape: Any, dtype: torch.dtype, model: str, mlir: str, position: int) -> Tensor:
    declared = (torch_dtype(item.type.tensor_type.elem_type) for item in _reference(model).model.graph.input)
    arrays = [to_numpy(x.to(own)) for x, own in zip(inputs, declared, strict=True)]
    result: Tensor = to_torch(_results(model, arrays)[position])
    return result.to(dtype)


def _model_of(
    node: NodeProto,
    tensors: Mapping[str, Tensor],
    constants: Mapping[str, Array],
    opsets: Mapping[str, int],
    fixes_sizes: bool,
) -> ModelProto:
    def described(name: str, x: Tensor) -> onnx.ValueInfoProto:
        shape = [int(size) if fixes_sizes or isinstance(size, int) else str(size) for size in x.shape]
        return helper.make_tensor_value_info(name, element_type(x.dtype), shape)

    inputs = [described(name, x) for name, x in tensors.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    stored = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    imports = [helper.make_opsetid(domain, opsets[domain]) for domain in {"", node.domain} & opsets.keys()]
    model = helper.make_model(
        helper.make_graph([node], "main", inputs, outputs, stored),
        opset_imports=sorted(imports, key=lambda item: item.domain),
        ir_version=10,
    )
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def _shape_of(output: onnx.ValueInfoProto, sizes: Mapping[str, Any]) -> list[Any] | None:
    axes = output.type.tensor_type.shape.dim
    shape = [axis.dim_value if axis.HasField("dim_value") else sizes.get(axis.dim_param) for axis in axes]
    return shape if output.type.tensor_type.HasField("shape") and all(size is not None for size in shape) else None


def _widened(x: Tensor) -> Tensor:
    """Returns a 16-bit tensor in float32, which is how the passes run a 16-bit model."""
    return x.float() if x.is_floating_point() and x.dtype.itemsize < 4 else x


def _serialized(model: ModelProto) -> str:
    return base64.b64encode(model.SerializeToString()).decode()


@functools.lru_cache(64)
def _reference(text: str) -> OnnxReference:
    model = ModelProto.FromString(base64.b64decode(text))
    return OnnxReference(Path("this op"), model, [item.name for item in model.graph.input], is_edited=True)


def _results(model: str, arrays: Sequence[Array]) -> list[Array]:
    try:
        return _reference(model)(arrays)
    except RunnerError as error:
        raise RuntimeError(str(error).partition("\n")[0]) from error


@functools.lru_cache(64)
def _as_mlir(model: str) -> str:
    """Returns the model as a function of torch ops. The passes run in a child process, since some crash."""
    command = [str(toolchain.compiler_tool("iree-opt")), "--torch-onnx-to-torch-backend-pipeline"]
    try:
        outcome = process.run(command, imported.mlir_of(_reference(model).model).encode(), _TIMEOUT_S)
    except Exception as error:
        raise Untranslatable(f"IREE cannot import it: {summarize(error)}") from error
    if outcome.status:
        raise Untranslatable("IREE cannot import it")
    return outcome.stdout
