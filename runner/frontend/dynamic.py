"""Decides which axes of the inputs may change from call to call, from `dynamic_shapes` or --dynamic."""

from __future__ import annotations

import keyword
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import Dim

from runner.core.interface.arrays import Array
from runner.core.interface.signature import Signature, TensorSpec, by_name
from runner.core.interface.sizes import Dimension, Sizes
from runner.core.interface.tree import Tree, join
from runner.errors import UsageError, warn
from runner.frontend.arguments import Arguments
from runner.runtime.verify.cases import resized

# PyTorch specialises a size of 1 as a constant, so such an axis is traced at this size instead.
_TRACED_IN_PLACE_OF_ONE = 3
_UNBOUNDED = 2**31


@dataclass(frozen=True)
class Axis:
    input: int
    axis: int
    dimension: Dimension
    is_required: bool = True
    """If this is set, it is an error for the model to fix the size of the axis."""
    derivation: tuple[str, Any] | None = None
    """A derived Dim such as `2 * length` has the name of its root dimension, and the function to apply to it."""


@dataclass(frozen=True)
class OpenAxis:
    """Stands in `dynamic_shapes` for an axis that a file leaves open, though its graph may turn out to fix it."""

    name: str | None


@dataclass(frozen=True)
class DynamicAxes:
    axes: tuple[Axis, ...]

    @classmethod
    def of(cls, arguments: Arguments, signature: Signature, *, automatic: bool) -> DynamicAxes:
        if arguments.dynamic_shapes is None:
            return cls(tuple(_automatic(signature.inputs, arguments.varying)) if automatic else ())
        return cls(tuple(_requested(arguments.dynamic_shapes, signature)))

    def for_export(self, example: Sequence[Array], *, keeps_ones: bool = False) -> tuple[list[Array], Any]:
        """Returns the inputs to trace with, and the dynamic axes of each in the form that torch.export takes.

        Every axis is `Dim.AUTO`, so PyTorch records the model's constraints on it instead of raising on them.
        """
        shapes, hints = [list(array.shape) for array in example], [dict[int, Any]() for _ in example]
        for item in self.axes:
            hints[item.input][item.axis] = Dim.AUTO
            if shapes[item.input][item.axis] < 2 - keeps_ones:
                shapes[item.input][item.axis] = min(_TRACED_IN_PLACE_OF_ONE, item.dimension.high or _UNBOUNDED)
        return list(map(resized, example, shapes)), tuple(hints)

    def constrain(self, tensors: Sequence[torch.Tensor]) -> None:
        """Tells the tracer each axis's bounds, and which sizes are equal or derived from others."""
        firsts: dict[str, Any] = {}
        for item in sorted(self.axes, key=lambda item: item.derivation is not None):
            size, dimension = tensors[item.input].shape[item.axis], item.dimension
            torch._check(size == firsts.setdefault(dimension.name, size))
            torch._check(size >= dimension.low)
            if dimension.high is not None:
                torch._check(size <= dimension.high)
            if item.derivation and item.derivation[0] in firsts:
                torch._check(size == item.derivation[1](firsts[item.derivation[0]]))

    def name_in(self, signature: Signature) -> Signature:
        """Returns the signature with the dynamic axes named. Raises if the example does not fit it."""
        example, shapes = [spec.shape_at({}) for spec in signature.inputs], [[*spec.shape] for spec in signature.inputs]
        for item in self.axes:
            shapes[item.input][item.axis] = item.dimension.name
        inputs = tuple(replace(spec, shape=tuple(shape)) for spec, shape in zip(signature.inputs, shapes, strict=True))
        named = replace(signature, inputs=inputs, sizes=Sizes(tuple(item.dimension for item in self.axes)))
        named.dimensions_of(example)
        return named

    def check_traced(self, signature: Signature) -> None:
        for item in self.axes:
            spec = signature.inputs[item.input]
            if item.is_required and isinstance(size := spec.shape[item.axis], int):
                raise UsageError(
                    f"Axis {item.axis} of `{spec.name}` cannot be dynamic: the model fixes it at {size}.\n"
                    "Leave it out of dynamic_shapes, or remove what fixes it, such as int() of a size or TorchScript."
                )
        if self.axes and not signature.sizes.dimensions:
            warn("The model fixes every size of its inputs, so the build is not dynamic.")


def _automatic(inputs: Sequence[TensorSpec], varying: Container[tuple[str, int]]) -> Iterator[Axis]:
    """Yields the batch axis and any axis that may be a length. The sides of an image or a volume stay fixed."""
    specs = [(position, spec) for position, spec in enumerate(inputs) if spec.shape and not spec.fixed]
    for position, spec in specs:
        owner = _owner(spec, inputs)
        for axis, size in enumerate(spec.shape_at({})):
            is_batch_of_one = size == 1 and axis == 0 and specs[0][1].shape[0] == 1
            if is_batch_of_one or (size > 1 and (axis == 0 or len(spec.shape) <= 3)) or (spec.name, axis) in varying:
                name = ("batch", "length")[axis] if owner is specs[0][1] and axis < 2 else _name_for(owner, axis)
                yield Axis(position, axis, Dimension(name), is_required=False)


def _owner(spec: TensorSpec, inputs: Sequence[TensorSpec]) -> TensorSpec:
    """Returns the input that this one's dimensions are named after, which is usually itself.

    An attention mask shares the sizes of the input that it pads, even if the model only indexes the mask.
    """
    if not spec.name.endswith("attention_mask"):
        return spec
    side = [other for other in inputs if ("decoder" in other.name) == ("decoder" in spec.name)]
    return next(other for other in side if other.shape[: len(spec.shape)] == spec.shape)


def _requested(dynamic_shapes: Any, signature: Signature) -> Iterator[Axis]:
    trees = dict(signature.arguments)
    if isinstance(dynamic_shapes, tuple | list) and len(dynamic_shapes) <= len(trees):
        dynamic_shapes = by_name(list(trees), dynamic_shapes, {})
    if not isinstance(dynamic_shapes, Mapping) or not dynamic_shapes.keys() <= trees.keys():
        raise UsageError(
            f"dynamic_shapes must be a dict or a tuple over the arguments: {', '.join(trees)}.\n"
            f"For example: {{{next(iter(trees), 'x')!r}: {{0: 'batch'}}}}."
        )
    leaves = [leaf for name, tree in trees.items() for leaf in _leaves(tree, dynamic_shapes.get(name), name)]
    for position, (spec, leaf) in enumerate(zip(signature.inputs, leaves, strict=True)):
        dims = dict(enumerate(leaf)) if isinstance(leaf, tuple | list) else {} if leaf is None else leaf
        rank = len(spec.shape)
        if not isinstance(dims, Mapping) or not all(axis in range(-rank, rank) for axis in dims):
            raise UsageError(f"dynamic_shapes for `{spec.name}` must map its axes, 0 to {rank - 1}, to Dims or names.")
        for axis, dim in dims.items():
            if dim is not None and not isinstance(dim, int) and getattr(dim, "type", None) != Dim.STATIC.type:
                yield _axis(position, axis % rank, spec, dim)


def _leaves(tree: Tree, request: Any, path: str) -> Iterator[Any]:
    if tree.kind == "tensor":
        yield request
    elif tree.children:
        items = dict(zip(tree.keys, request, strict=False)) if isinstance(request, tuple | list) else request or {}
        if not isinstance(items, Mapping) or not items.keys() <= set(tree.keys):
            raise UsageError(f"dynamic_shapes for `{path}` must have its items: {list(tree.keys)}.")
        for key, child in zip(tree.keys, tree.children, strict=True):
            yield from _leaves(child, items.get(key), join(path, key))


def _axis(position: int, axis: int, spec: TensorSpec, dim: Any) -> Axis:
    if isinstance(dim, OpenAxis):
        name = _identifier(dim.name) if dim.name else _name_for(spec, axis)
        return Axis(position, axis, Dimension(name, min(1, int(spec.shape[axis]))), is_required=False)
    if isinstance(dim, str):
        return Axis(position, axis, Dimension(_identifier(dim), min(1, int(spec.shape[axis]))))
    if not isinstance(dim, Dim | type(Dim.AUTO)):
        raise UsageError(f"dynamic_shapes gives axis {axis} of `{spec.name}` as {dim!r}.\nUse a Dim, a name or None.")
    root = getattr(dim, "root", None)
    name = _identifier(dim.__name__) if isinstance(dim, Dim) and not root else _name_for(spec, axis)
    high = int(dim.max) if dim.max is not None and dim.max < _UNBOUNDED else None
    is_required = getattr(dim, "type", None) != Dim.AUTO.type
    derivation = (_identifier(root.__name__), vars(dim)["fn"]) if root else None
    return Axis(
        position, axis, Dimension(name, int(dim.min or min(1, spec.shape[axis])), high), is_required, derivation
    )


def _name_for(spec: TensorSpec, axis: int) -> str:
    return _identifier(f"{spec.name}_{axis}")


def _identifier(name: str) -> str:
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"_{name}"
