"""Reads and writes --quant-file, which extends ppl.nn's JSON of ranges for tensors and precisions for nodes."""

from __future__ import annotations

import collections
import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import torch
from torch.fx import Node

from runner.core.interface import textfiles
from runner.errors import UsageError, warn
from runner.graph.nodes import aten, is_constant, module_of, modules_of, operand, shape, tensors_of
from runner.graph.ops import codes, integer
from runner.graph.ops.hadamard import BLOCK
from runner.graph.passes.decompose import Decomposed
from runner.graph.passes.integer_layers import layers_of
from runner.graph.quantization.scheme import DataType, LayerScheme, Scheme, can_rotate, data_types_of, name_of, prepared
from runner.graph.sizes import fixed
from runner.graph.views import VIEW_OPS

_MAX_BYTES = 2**28
_LISTED = 3
_MOST_COMPONENTS = 128

Float = Annotated[float, msgspec.Meta(ge=-1e38, le=1e38)]
Scale = Annotated[float, msgspec.Meta(ge=codes.MIN_SCALE, le=1e35)]
Component = Annotated[float, msgspec.Meta(ge=-1e4, le=1e4)]


class _Tensor(msgspec.Struct):
    bit_width: Literal[8] = 8
    per_channel: bool = False
    sym: bool = False
    scale: Scale | list[Scale] | None = None
    zero_point: Float | list[Float] = 0
    tensor_min: Float | list[Float] | None = None
    tensor_max: Float | list[Float] | None = None


class _Op(msgspec.Struct):
    data_type: DataType
    rotates: bool = False
    input_scale: Scale | None = None
    input_zero_point: Annotated[int, msgspec.Meta(ge=0, le=codes.MAX_CODE)] = 0


class _Corrections(msgspec.Struct, forbid_unknown_fields=True):
    input_factors: list[Scale] | None = None
    input_means: list[Float] | None = None
    input_components: list[list[Component]] | None = None
    bias_correction: list[Float] | None = None


class _QuantFile(msgspec.Struct, forbid_unknown_fields=True):
    quant_info: dict[str, Any] = {}
    op_info: dict[str, Any] = {}
    corrections: dict[str, Any] = {}


def read(path: Path, source: Decomposed, input_names: list[str], base: Scheme) -> Scheme:
    """Returns `base` with the file's entries applied. Entries for tensors that no layer reads are ignored."""
    tensors, ops, corrections = _sections(path)
    graph = prepared(source).graph
    placeholders = [node for node in graph.find_nodes(op="placeholder") if not is_constant(node)]
    inputs, chosen, used = dict(zip(placeholders, input_names, strict=True)), dict(base), set[str]()
    for layer in layers_of(graph):
        given, weight = _first(_names_of_input(layer, inputs), tensors), _first(_names_of_weight(layer), tensors)
        op, corrected = (_first(_names_of_layer(layer), entries) for entries in (ops, corrections))
        own, channels = chosen[name_of(layer)], fixed(shape(operand(layer, 1))[0])
        try:
            if (name := corrected) is not None:  # A range that was calibrated without the corrections does not apply.
                own = replace(own, input_qparams=None, **_corrections_for(layer, corrections[name]))
            if (name := given) is not None:
                own = replace(own, input_qparams=_qparams(tensors[name]))
            if (name := weight) is not None:
                own = replace(own, weight_scales=_scales(tensors[name], channels))
            if (name := op) is not None:
                own = _with_precision(own, ops[name], layer, is_exact=name in _names_of_layer(layer)[:2])
        except ValueError as error:
            raise UsageError(f"`{name}` in {path} {error}.") from error
        chosen[name_of(layer)] = own
        used |= {name for name in (given, weight, op, corrected) if name is not None}
    _check_overruled(path, ops, layers_of(graph), chosen)
    _check_names(path, bool(used), [*ops, *corrections], [source])
    return chosen


def read_for_generation(path: Path, functions: Collection[Decomposed]) -> dict[str, DataType]:
    """Returns the precisions that the file gives the layers of a model that generates."""
    (tensors, ops, corrections), types = _sections(path), dict[str, DataType]()
    if tensors or corrections or any(op.data_type in ("INT16", "BFLOAT16") or op.input_scale for op in ops.values()):
        raise UsageError(
            f"For a model that generates, {path} may give only the data types INT4, INT8 and FLOAT32.\n"
            "Leave everything else out."
        )
    for layer in (layer for source in functions for layer in layers_of(prepared(source).graph)):
        if (name := _first(_names_of_layer(layer), ops)) is not None:
            types[name_of(layer)] = ops[name].data_type
    _check_names(path, bool(types), [*ops], functions)
    return types


def labels_of(layers: Sequence[Node]) -> dict[str, str]:
    """Returns the name by which a file calls each `name_of(layer)`. That is its module's path, if no other has it."""
    modules, owners = collections.defaultdict[str, set[str]](set), collections.defaultdict[str, set[str]](set)
    for layer in layers:
        modules[name_of(layer)].add(module_of(layer))
        owners[module_of(layer)].add(name_of(layer))
    return {
        name: module if len(own) == 1 and (module := min(own)) and len(owners[module]) == 1 else name
        for name, own in modules.items()
    }


def text_of(layers: Mapping[str, LayerScheme]) -> str:
    """Returns a file for the layers with these labels. Each one's precision has a line, and the arrays follow."""
    ops, corrections = dict[str, dict[str, Any]](), dict[str, dict[str, Any]]()
    for label, own in layers.items():
        ops[label] = {"data_type": own.data_type, **({"rotates": True} if own.rotates else {})}
        if own.input_qparams is not None:
            scale, zero_point = _numbers(own.input_qparams)
            ops[label] |= {"input_scale": scale, "input_zero_point": int(zero_point)}
        arrays = {name: getattr(own, name) for name in _Corrections.__struct_fields__}
        if any(array is not None for array in arrays.values()):
            corrections[label] = {name: _numbers(array) for name, array in arrays.items() if array is not None}

    def section(title: str, entries: Mapping[str, object]) -> str:
        lines = ",".join(f"\n    {json.dumps(label)}: {json.dumps(entry)}" for label, entry in entries.items())
        return f'  "{title}": {{{lines}\n  }}'

    return f"{{\n{section('op_info', ops)},\n{section('corrections', corrections)}\n}}\n"


def _numbers(tensor: torch.Tensor) -> list[Any]:
    """Returns the shortest decimals that read back as the same float32 values."""
    return [*map(_numbers, tensor)] if tensor.dim() > 1 else [float(str(number)) for number in tensor.numpy()]


def _sections(path: Path) -> tuple[dict[str, _Tensor], dict[str, _Op], dict[str, _Corrections]]:
    try:
        parsed = textfiles.parse_json(textfiles.read(path, "quantization file", _MAX_BYTES))
        file = _checked(parsed, _QuantFile, path, "It")
    except ValueError as error:
        raise UsageError(f"The quantization file {path} is not JSON: {error}.") from error

    def entries(section: Mapping[str, Any], kind: Any) -> dict[str, Any]:
        return {name: _checked(entry, kind, path, f"`{name}`") for name, entry in section.items()}

    return entries(file.quant_info, _Tensor), entries(file.op_info, _Op), entries(file.corrections, _Corrections)


def _check_names(path: Path, is_used: bool, names: Sequence[str], sources: Collection[Decomposed]) -> None:
    layers = [layer for source in sources for layer in layers_of(prepared(source).graph)]
    if not is_used:
        examples = ", ".join(f"`{module_of(layer)}`" for layer in layers[:_LISTED]) or "none"
        examples += " and others" * (len(layers) > _LISTED)
        raise UsageError(
            f"{path} names no layer of the model, nor any layer's input or weight.\nIts layers: {examples}."
        )
    known = {name for source in sources for node in source.graph.nodes for name in modules_of(node)}
    if unknown := sorted({*names} - known - {*map(name_of, layers)}):
        warn(f"The model has no `{'`, `'.join(unknown[:_LISTED])}`, which `op_info` in {path} names.")


def _check_overruled(path: Path, ops: Mapping[str, _Op], layers: Sequence[Node], chosen: Scheme) -> None:
    """Warns of a layer's own entry that has lost to its weight's, or to that of a layer with the same weight."""
    pairs = dict.fromkeys((module_of(layer), name_of(layer)) for layer in layers)
    modules = collections.Counter(module for module, _ in pairs)
    for module, name in pairs:
        if module in ops and modules[module] == 1 and (own := chosen[name].data_type) != ops[module].data_type:
            warn(
                f"`{module}` is {own}, and not {ops[module].data_type} as {path} says, because its weight is shared.\n"
                f"Give the precision of all its users in one entry, `{name}`."
            )


def _with_precision(own: LayerScheme, op: _Op, layer: Node, *, is_exact: bool) -> LayerScheme:
    """A layer stays in float32 if it lacks the precision that the file gives to a whole module around it."""
    if op.data_type not in (possible := data_types_of(layer)) and is_exact:
        raise ValueError(f"has no {op.data_type} kernel. It can be {', '.join(possible)}")
    if op.rotates and is_exact and not can_rotate(layer):
        raise ValueError(f"cannot rotate, since it is no linear layer with a multiple of {BLOCK} input features")
    own = replace(own, data_type=op.data_type if op.data_type in possible else "FLOAT32")
    if op.rotates and can_rotate(layer):  # Ranges that were found without the rotation do not apply.
        own = replace(own, rotates=True, input_qparams=None, weight_scales=None)
    return replace(own, input_qparams=torch.tensor([op.input_scale, op.input_zero_point])) if op.input_scale else own


def _corrections_for(layer: Node, entry: _Corrections) -> dict[str, Any]:
    filters, channels, *taps = map(fixed, shape(operand(layer, 1)))
    given = {name: own for name, own in msgspec.structs.asdict(entry).items() if own is not None}
    is_grouped = "input_factors" in given and channels != shape(operand(layer))[1]
    if layer.target is aten.convolution.default and ("input_means" in given or is_grouped):
        raise ValueError("is a convolution, which can have no input_means, and input_factors only without groups")
    if not 0 < len(given.get("input_components", [[]])) <= _MOST_COMPONENTS:
        raise ValueError(f"must have from 1 to {_MOST_COMPONENTS} rows in input_components")
    lengths = {"bias_correction": filters, "input_components": channels * math.prod(taps)}
    for name, arrays in given.items():
        for array in arrays if name == "input_components" else [arrays]:
            if len(array) != (count := lengths.get(name, channels)):
                raise ValueError(f"has {len(array)} numbers in {name}, and the layer needs {count}")
    return {name: torch.tensor(own) for name, own in given.items()}


def _names_of_layer(layer: Node) -> list[str]:
    return [name_of(layer), *reversed(modules_of(layer))]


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
