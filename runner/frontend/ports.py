"""Makes the example and the signature for models that declare their own inputs (ports), as ONNX and MLIR do."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from runner.core.interface import userfiles
from runner.core.interface.arrays import Array, is_tensor, to_numpy
from runner.core.interface.dtypes import is_float, numpy_dtype
from runner.core.interface.signature import Signature, TensorSpec, by_name
from runner.core.interface.sizes import Size, spelled
from runner.core.interface.tree import Tree
from runner.core.options.table import Options
from runner.errors import UsageError
from runner.frontend.arguments import Arguments
from runner.frontend.batches import batched, check_size

UNNAMED = "?"
"""This marks an axis of any size that the model ties to no other axis."""

_TOKENS = 128
_PIXELS = 224
_CHANNELS = 3


@dataclass(frozen=True)
class Port:
    name: str
    dtype: str
    shape: tuple[Size, ...] | None
    """The shape is None if the model does not even declare the rank."""
    rows: int | None = None
    """If the input indexes tables, the smallest of them has this many rows."""

    @property
    def fill(self) -> int | None:
        """Returns the neutral value of a tensor that accompanies token ids, or None for any other input."""
        return {"attention_mask": 1, "token_type_ids": 0}.get(self.name)


@dataclass(frozen=True)
class Example:
    arrays: dict[str, Array]
    """The arrays are in the order of the ports."""
    fills: dict[str, int]
    """Later calls may leave out these inputs. See `Signature.fills`."""


def example_for(ports: Sequence[Port], arguments: Arguments, options: Options) -> Example:
    """Returns the caller's arguments or --inputs, or else generates inputs for --input-shape or the declared shapes."""
    if arguments.give_inputs(options):
        given = _named(ports, arguments.args, arguments.kwargs)
        arrays = {port.name: _as_array(port, given[port.name]) for port in ports if port.name in given}
    elif options.inputs:
        given = _named(ports, *userfiles.read(Path(options.inputs)))
        arrays = {p.name: userfiles.conform(given[p.name], p.dtype, p.name) for p in ports if p.name in given}
    else:
        arrays = {}
    if arrays:  # A file may hold many more rows than the model's fixed batch.
        arrays = dict(zip(arrays, batched([*arrays.values()], options.batch_size), strict=True))
    missing = [port for port in ports if port.name not in arrays]
    if arrays and (needed := [port.name for port in missing if port.fill is None]):
        raise UsageError(f"The input `{needed[0]}` is missing. {_takes(ports)}")

    shapes = {name: array.shape for name, array in arrays.items()} or _shapes_asked_for(ports, options)
    shapes = _completed(ports, shapes)
    check_size([shapes[port.name] for port in missing], "--input-shape")
    generator = np.random.default_rng(options.seed)
    arrays |= {port.name: _generate(port, shapes[port.name], generator) for port in missing}
    fills = {port.name: port.fill for port in missing if port.fill is not None}
    names = [port.name for port in ports]
    ordered = dict(zip(names, batched([arrays[name] for name in names], options.batch_size), strict=True))
    _completed(ports, {name: array.shape for name, array in ordered.items()})
    return Example(ordered, fills)


def signature_of(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], fills: Mapping[str, int]) -> Signature:
    """Returns a signature that takes tensors by position or name, and returns one tensor or a tuple of several."""
    names, tensor = tuple(spec.name for spec in inputs), Tree("tensor")
    result = tensor if len(outputs) == 1 else Tree("tuple", tuple(range(len(outputs))), (tensor,) * len(outputs))
    arguments = tuple((name, tensor) for name in names)
    return Signature(names, arguments, tuple(inputs), result, tuple(outputs), {}, {**fills})


def _named(ports: Sequence[Port], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    names = [port.name for port in ports]
    if len(args) > len(names):
        raise UsageError(f"{len(args)} inputs are given, and the model has {len(names)}. {_takes(ports)}")
    given = by_name(names, args, kwargs)
    if unknown := [name for name in given if name not in names]:
        raise UsageError(f"The model has no input `{unknown[0]}`. {_takes(ports)}")
    return given


def _takes(ports: Sequence[Port]) -> str:
    return f"It takes: {', '.join(port.name for port in ports) or 'nothing'}."


def _as_array(port: Port, value: Any) -> Array:
    if not is_tensor(value):
        raise UsageError(f"`{port.name}` must be a tensor or a NumPy array, not {type(value).__name__}.")
    if (array := to_numpy(value)).dtype.name != port.dtype:
        raise UsageError(f"`{port.name}` is {array.dtype.name}, and the model takes {port.dtype}.\nConvert it.")
    return array.astype(numpy_dtype(port.dtype), order="C")


def _shapes_asked_for(ports: Sequence[Port], options: Options) -> dict[str, tuple[int, ...]]:
    asked = options.input_shape or ()
    named = {item.name: item for item in asked if item.name}
    given = _named(ports, [item for item in asked if not item.name], named)
    if len(given) < len(asked):
        raise UsageError("--input-shape gives an input twice.\nGive each input once.")
    for port in ports:
        if port.name in given and given[port.name].dtype not in (None, port.dtype):
            raise UsageError(f"`{port.name}` must be {port.dtype}.\nLeave the dtype out of --input-shape.")
    return {name: item.shape for name, item in given.items()}


def _completed(ports: Sequence[Port], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """Checks the shapes against the ports, and gives the other ports shapes that go with them."""
    sizes: dict[Size, int] = {}
    for port in ports:
        if port.shape is not None and (shape := shapes.get(port.name)) is not None:
            pairs = list(zip(port.shape, shape, strict=False))
            if len(shape) != len(port.shape) or any(isinstance(a, int) and a != b for a, b in pairs):
                raise UsageError(
                    f"`{port.name}` has the shape {list(shape)}, and the model takes {spelled(port.shape)}."
                )
            sizes = {_key(port, size, axis): actual for axis, (size, actual) in enumerate(pairs)} | sizes
    completed = dict(shapes)
    for port in ports:
        if port.name in shapes:
            continue
        if port.shape is None:
            raise UsageError(f"The model does not tell the shape of `{port.name}`.\nGive --input-shape or --inputs.")
        completed[port.name] = tuple(
            size
            if isinstance(size, int)
            else sizes.setdefault(_key(port, size, axis), _default_size(size, _role(port, size, axis), len(port.shape)))
            for axis, size in enumerate(port.shape)
        )
    return completed


def _key(port: Port, size: Size, axis: int) -> Size:
    """Returns a size's key. Unnamed axes in the same position share one, as they are likely one batch or length."""
    return f"{UNNAMED}{_role(port, size, axis)}" if size == UNNAMED else size


def _role(port: Port, size: Size, axis: int) -> int:
    """Returns the position that an axis usually has. A recurrent layer's state has its batch second, not first."""
    is_state = len(port.shape or ()) == 3 and re.fullmatch(r"state|[hc]_?0?", port.name, re.IGNORECASE)
    return 0 if is_state and (size, axis) == (UNNAMED, 1) else axis


def _default_size(name: str, axis: int, rank: int) -> int:
    if re.search("batch", name, re.IGNORECASE) or (axis == 0 and not re.search("seq|len", name, re.IGNORECASE)):
        return 1
    if rank == 4 and not re.search("seq|len", name, re.IGNORECASE):
        return _CHANNELS if re.search("channel|^c$", name, re.IGNORECASE) else _PIXELS
    return _TOKENS


def _generate(port: Port, shape: tuple[int, ...], generator: np.random.Generator) -> Array:
    dtype = numpy_dtype(port.dtype)
    if port.fill is not None or "mask" in port.name.lower():
        return np.full(shape, 1 if port.fill is None else port.fill, dtype)
    if is_float(port.dtype):
        return np.asarray(generator.standard_normal(shape, np.float32)).astype(dtype, copy=False)
    stop = 2 if port.dtype == "bool" else min(port.rows or (256 if port.dtype == "uint8" else 2), np.iinfo(dtype).max)
    return np.asarray(generator.integers(0, stop, shape, dtype))
