"""Reads an ONNX file, loads its external weights, inlines its local functions and sorts its nodes."""

from __future__ import annotations

import contextlib
import graphlib
import math
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx.inliner
import onnx.version_converter
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from runner.core.interface.dtypes import DTYPES
from runner.errors import ModelError, UsageError, summarize
from runner.frontend.onnx import external
from runner.frontend.onnx.schedule import all_nodes, names_read, subgraphs
from runner.frontend.ports import UNNAMED, Port

# Before this opset, broadcasting was controlled by attributes of each op.
_OLDEST_OPSET = 7
_INDEX_PRESERVING = ("Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def read(path: Path) -> ModelProto:
    try:
        model = ModelProto.FromString(path.read_bytes())
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:
        raise _damaged(path, summarize(error)) from error
    if not model.graph.output or not model.opset_import:
        raise _damaged(path, "it has no graph" if not model.graph.output else "it names no opset")
    for item in (*model.opset_import, *all_nodes(model.graph.node)):
        if item.domain == "ai.onnx":
            item.domain = ""
    _sort(model.graph, path)
    try:
        _load_external_data(model, path)
        for tensor in _tensors(model.graph):
            numpy_helper.to_array(tensor)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from error
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise _damaged(path, f"a tensor in it cannot be read ({summarize(error)})") from error
    return upgraded(model, _OLDEST_OPSET)


def upgraded(model: ModelProto, opset: int) -> ModelProto:
    """Returns the model converted to at least that opset, or unchanged if the onnx library cannot convert it."""
    if any(not item.domain and item.version < opset for item in model.opset_import):
        with contextlib.suppress(RuntimeError, ValueError, onnx.version_converter.ConvertError):
            return onnx.version_converter.convert_version(model, opset)
    return model


def ports_of(graph: GraphProto) -> list[Port]:
    """Returns the graph's inputs, without the weights that old files list among them. Raises on unsupported types."""
    stored, rows = {item.name for item in graph.initializer}, _rows_indexed(graph)
    for output in graph.output:
        if output.type.WhichOneof("value"):
            _dtype(output)
    inputs = [item for item in graph.input if item.name not in stored]
    return [Port(item.name, _dtype(item), _shape(item), rows.get(item.name)) for item in inputs]


def _dtype(value: ValueInfoProto) -> str:
    kind, element = value.type.WhichOneof("value") or "untyped value", value.type.tensor_type.elem_type
    if kind != "tensor_type":
        what = kind.removesuffix("_type").replace("_", " ")
    elif element not in helper.get_all_tensor_dtypes() or element == TensorProto.STRING:
        what = "tensor of strings" if element == TensorProto.STRING else "tensor of an unknown type"
    elif (dtype := helper.tensor_dtype_to_np_dtype(element).name) in DTYPES:
        return dtype
    else:
        what = f"tensor of {dtype}"
    raise ModelError(
        f"`{value.name}` is an ONNX {what}, which cannot pass into or out of a compiled model.\n"
        "Export the part of the model that takes and gives tensors of ordinary numbers."
    )


def _shape(value: ValueInfoProto) -> tuple[int | str, ...] | None:
    if not value.type.tensor_type.HasField("shape"):
        return None
    return tuple(
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param or UNNAMED
        for axis in value.type.tensor_type.shape.dim
    )


def _rows_indexed(graph: GraphProto) -> dict[str, int]:
    """Maps each value whose elements index a stored table to the size of the smallest such table."""
    tables = {item.name: item.dims for item in graph.initializer}
    rows: dict[str, int] = {}
    for node in reversed(graph.node):
        if node.op_type == "Gather" and len(node.input) == 2 and tables.get(node.input[0]):
            axis = next((item.i for item in node.attribute if item.name == "axis"), 0)
            name, size = node.input[1], tables[node.input[0]][axis % len(tables[node.input[0]])]
        elif node.op_type in _INDEX_PRESERVING and node.input and node.output[0] in rows:
            name, size = node.input[0], rows[node.output[0]]
        else:
            continue
        rows[name] = min(size, rows.get(name, size))
    return rows


def _sort(graph: GraphProto, path: Path) -> None:
    """Sorts the nodes topologically. The standard requires that, but ONNX Runtime does not, so some files ignore it."""
    producers = {name: position for position, node in enumerate(graph.node) for name in node.output}
    given = {item.name for item in (*graph.input, *graph.initializer)}
    given |= {sparse.values.name for sparse in graph.sparse_initializer}
    for name in (*(name for node in graph.node for name in node.input), *(item.name for item in graph.output)):
        if name and name not in producers and name not in given:
            raise _damaged(path, f"nothing in it produces `{name}`")
    sources = {
        n: {producers[name] for name in names_read(node) if name in producers} for n, node in enumerate(graph.node)
    }
    if any(source > n for n, earlier in sources.items() for source in earlier):
        try:
            nodes = [graph.node[n] for n in graphlib.TopologicalSorter(sources).static_order()]
        except graphlib.CycleError:
            raise _damaged(path, "its nodes form a cycle") from None
        del graph.node[:]
        graph.node.extend(nodes)


def _tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        for inner in subgraphs(node):
            yield from _tensors(inner)


def _load_external_data(model: ModelProto, path: Path) -> None:
    tensors = [tensor for tensor in _tensors(model.graph) if tensor.data_location == TensorProto.EXTERNAL]
    known = external.names_in(path) if tensors else set()
    for tensor in tensors:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        name = entries.get("location", "")
        if name not in known or not all(entries.get(key, "0").isdecimal() for key in ("offset", "length")):
            raise _damaged(path, f"it does not say where `{tensor.name}` is kept")
        if (file := external.locate(path, name)) is None:
            raise UsageError(f"{path} keeps weights in {name!r}, outside its folder.\nSave them beside the model.")
        if not file.is_file():
            raise UsageError(f"{path} keeps weights in {name!r}, which is missing.\nPut that file beside the model.")
        offset = int(entries.get("offset", 0))
        byte_size = math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        if offset + (length := int(entries.get("length", byte_size))) > file.stat().st_size:
            raise UsageError(f"{file} is too short to hold `{tensor.name}`.\nFetch or export the model again.")
        with file.open("rb") as data:
            data.seek(offset)
            tensor.raw_data = data.read(length)
        tensor.data_location = TensorProto.DEFAULT
        del tensor.external_data[:]


def _damaged(path: Path, cause: str) -> UsageError:
    return UsageError(
        f"{path} is not a valid ONNX model: {cause.removesuffix('.')}.\n"
        "Fetch or export it again. In a Git clone, run `git lfs pull`."
    )
