"""Reads --quant-file, which is ppl.nn's JSON of ranges for tensors and precisions for nodes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import torch
from torch.fx import Node

from runner.core.interface import textfiles
from runner.errors import UsageError, warn
from runner.graph.nodes import is_constant, module_of, modules_of, operand, shape, tensors_of
from runner.graph.ops import codes, integer
from runner.graph.passes.decompose import Decomposed
from runner.graph.passes.integer_layers import layers_of
from runner.graph.quantization.scheme import Scheme, name_of, prepared
from runner.graph.sizes import fixed
from runner.graph.views import VIEW_OPS

_MAX_BYTES = 2**26
_LISTED = 3

Float = Annotated[float, msgspec.Meta(ge=-1e38, le=1e38)]
Scale = Annotated[float, msgspec.Meta(ge=codes.MIN_SCALE, le=1e35)]


class _Tensor(msgspec.Struct):
    bit_width: Literal[8] = 8
    per_channel: bool = False
    sym: bool = False
    scale: Scale | list[Scale] | None = None
    zero_point: Float | list[Float] = 0
    tensor_min: Float | list[Float] | None = None
    tensor_max: Float | list[Float] | None = None


class _Op(msgspec.Struct):
    data_type: Literal["INT8", "FLOAT32"]


class _QuantFile(msgspec.Struct, forbid_unknown_fields=True):
    quant_info: dict[str, Any] = {}
    op_info: dict[str, Any] = {}


def read(path: Path, source: Decomposed, input_names: list[str], base: Scheme) -> Scheme:
    """Returns `base` with the file's entries applied. Entries for tensors that no layer reads are ignored."""
    try:
        parsed = textfiles.parse_json(textfiles.read(path, "quantization file", _MAX_BYTES))
        file = _checked(parsed, _QuantFile, path, "It")
    except ValueError as error:
        raise UsageError(f"The quantization file {path} is not JSON: {error}.") from error
    tensors = {name: _checked(entry, _Tensor, path, f"`{name}`") for name, entry in file.quant_info.items()}
    ops = {name: _checked(entry, _Op, path, f"`{name}`") for name, entry in file.op_info.items()}
    graph = prepared(source).graph
    placeholders = [node for node in graph.find_nodes(op="placeholder") if not is_constant(node)]
    inputs = dict(zip(placeholders, input_names, strict=True))
    input_qparams, weight_scales = dict(base.input_qparams), dict(base.weight_scales)
    float_layers, used = set(base.float_layers), set[str]()
    for layer in layers_of(graph):
        given, weight = _first(_names_of_input(layer, inputs), tensors), _first(_names_of_weight(layer), tensors)
        op, channels = _first(reversed(modules_of(layer)), ops), fixed(shape(operand(layer, 1))[0])
        try:
            if (name := given) is not None:
                input_qparams[name_of(layer)] = _qparams(tensors[name])
            if (name := weight) is not None:
                weight_scales[name_of(layer)] = _scales(tensors[name], channels)
        except ValueError as error:
            raise UsageError(f"`{name}` in {path} {error}.") from error
        if op is not None and ops[op].data_type == "FLOAT32":
            float_layers.add(name_of(layer))
        used |= {name for name in (given, weight, op) if name is not None}
    if not used:
        examples = ", ".join(f"`{module_of(layer)}`" for layer in layers_of(graph)[:_LISTED]) or "none"
        raise UsageError(
            f"{path} names no layer of the model, nor any layer's input or weight.\nIts layers: {examples}."
        )
    if unknown := sorted(ops.keys() - {name for node in source.graph.nodes for name in modules_of(node)}):
        warn(f"The model has no `{'`, `'.join(unknown[:_LISTED])}`, which `op_info` in {path} names.")
    return Scheme(input_qparams, weight_scales, frozenset(float_layers))


def _checked(value: Any, kind: Any, path: Path, what: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path} is no quantization file. {what} is wrong: {error}.") from error


def _first(names: Any, entries: Mapping[str, object]) -> str | None:
    return next((name for name in names if name in entries), None)


def _names_of_input(layer: Node, inputs: Mapping[Node, str]) -> Iterator[str]:
    """Yields the names that a file may give a layer's input, including the path of a module whose output it is."""
    reader, node = layer, operand(layer)
    while True:
        yield from [inputs[node]] if node in inputs else tensors_of(node)[1]
        yield from (path for path in reversed(modules_of(node)) if path not in modules_of(reader))
        if node.target not in VIEW_OPS:
            return
        reader, node = node, operand(node)


def _names_of_weight(layer: Node) -> list[str]:
    return [*tensors_of(layer)[0][1:2], f"{module_of(layer)}.weight".removeprefix(".")]


def _qparams(entry: _Tensor) -> torch.Tensor:
    """Returns the scale and the zero point of a layer's input. A symmetric range has its zero point at 128."""
    numbers = (entry.scale, entry.zero_point, entry.tensor_min, entry.tensor_max)
    if entry.per_channel or any(isinstance(number, list) for number in numbers):
        raise ValueError("is a layer's input, which must have one range and not one for each channel")
    if entry.sym:
        return torch.tensor([float(_scales(entry, 1)), integer.MAX_WEIGHT_CODE + 1])
    if entry.scale is None:
        return torch.stack(codes.qparams_for_range(*_range(entry)))
    if entry.zero_point not in range(codes.MAX_CODE + 1):
        raise ValueError(f"must have a whole zero_point from 0 to {codes.MAX_CODE}")
    return torch.tensor([entry.scale, entry.zero_point], dtype=torch.float32)


def _scales(entry: _Tensor, channels: int) -> torch.Tensor:
    if torch.tensor(entry.zero_point).any():
        raise ValueError("must be symmetric, with a zero_point of 0")
    scales = _range(entry).abs().amax(0) / integer.MAX_WEIGHT_CODE if entry.scale is None else torch.tensor(entry.scale)
    if scales.numel() not in (1, channels):
        raise ValueError(f"has {scales.numel()} ranges, and the layer has {channels} output channels")
    return scales.clamp_min(codes.MIN_SCALE).expand(channels).clone()


def _range(entry: _Tensor) -> torch.Tensor:
    if entry.tensor_min is None or entry.tensor_max is None:
        raise ValueError("needs a scale, or tensor_min and tensor_max")
    low, high = torch.tensor(entry.tensor_min), torch.tensor(entry.tensor_max)
    if low.shape != high.shape or (low > high).any():
        raise ValueError("must have a tensor_max for each tensor_min, and none below it")
    return torch.stack([low, high])
