"""Describes what a compiled model takes and returns, and makes the checks that IREE leaves to its caller."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from runner.core.interface import dtypes
from runner.core.interface.host_code import HostCode
from runner.core.interface.sizes import Size, Sizes, evaluate, spelled
from runner.core.interface.tree import Order, Tree, literal, out_of_order
from runner.errors import UsageError


@dataclass(frozen=True)
class IndexRange:
    start: int
    stop: int

    def within(self, other: IndexRange) -> IndexRange:
        return IndexRange(max(self.start, other.start), min(self.stop, other.stop))

    def check(self, lowest: int, highest: int, what: str) -> None:
        if lowest < self.start or highest >= self.stop:
            raise UsageError(
                f"{what} holds the index {lowest if lowest < self.start else highest}, "
                f"and only {self.start} to {self.stop - 1} are valid."
            )


@dataclass(frozen=True)
class Guard:
    """Checks values that the model computes, for which the program returns an extra tensor of integers.

    For an index, the tensor holds its minimum and maximum. For an assertion, it holds one value, which is 0 on failure.
    """

    op: str
    """This names the op that takes the index, or the module that makes the assertion."""
    valid: IndexRange | None
    """The range is None if it depends on a dynamic size. The program then returns its start and stop too."""
    failure: str | None = None
    """For an assertion, this says what has gone wrong if it fails."""

    def check(self, *values: int) -> None:
        if self.failure is None:
            lowest, highest, *bounds = values
            (self.valid or IndexRange(*bounds)).check(lowest, highest, f"With these inputs, the index of {self.op}")
        elif not values[0]:
            raise UsageError(f"With these inputs, a check in {self.op or 'the model'} fails: {self.failure}")


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[Size, ...]
    dtype: str
    indexes: IndexRange | None = None
    """If the model uses the tensor as an index, its values must lie in this range."""
    fixed: str | None = None
    """If the program is valid for only one value of the tensor, this is that value, written as a list."""

    @classmethod
    def of(cls, name: str, tensor: Any) -> TensorSpec:
        dtype = dtypes.name_of(tensor.dtype)
        if dtype not in dtypes.DTYPES:
            raise UsageError(f"`{name}` has the dtype {dtype}.\nConvert it to one of {', '.join(dtypes.NAMES)}.")
        return cls(name, tuple(tensor.shape), dtype)

    def shape_at(self, dimensions: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(evaluate(size, dimensions) for size in self.shape)

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}{spelled(self.shape)}"


@dataclass(frozen=True)
class Signature:
    positional: tuple[str, ...]
    """These parameters may be given by position."""
    arguments: tuple[tuple[str, Tree], ...]
    """The model was compiled with these named arguments, whose tensors are in the order of `inputs`."""
    inputs: tuple[TensorSpec, ...]
    result: Tree
    outputs: tuple[TensorSpec, ...]
    defaults: dict[str, str] = field(default_factory=dict)
    """These parameters have constant defaults. Passing the default is the same as leaving the argument out."""
    fills: dict[str, int] = field(default_factory=dict)
    """A call may leave out these tensors, which are then filled with the given value."""
    guards: tuple[Guard, ...] = ()
    sizes: Sizes = Sizes()
    updates: tuple[int, ...] = ()
    """The model changes the inputs at these positions in place. Their new values are its last outputs."""
    order: Order = "any"
    """This says how the model depends on the order of its dict arguments' items and of its extra keywords."""
    extra_keywords: tuple[str, ...] = ()
    """The model takes these arguments through `**kwargs`. They are in the example's order."""
    state: tuple[str, ...] = ()
    """The inputs and outputs with these names stay on the device between calls. They come after all the others."""
    in_place: tuple[str, ...] = ()
    """The program writes these state outputs into the inputs of the same names, and does not return them."""
    functions: dict[str, Signature] = field(default_factory=dict)
    """A model that generates is several functions, which the host calls in turn. See `runtime.generation.decoder`."""
    stages: dict[str, Signature] = field(default_factory=dict)
    """A model whose sizes or control flow depend on its data is several functions too, which `host_code` calls."""
    host_code: HostCode | None = None

    @functools.cached_property
    def own_inputs(self) -> tuple[TensorSpec, ...]:
        """Returns the inputs that a caller passes, which are those that are not state."""
        return tuple(spec for spec in self.inputs if spec.name not in self.state)

    @functools.cached_property
    def returned(self) -> tuple[TensorSpec, ...]:
        """Returns the outputs that the program's function returns."""
        return tuple(spec for spec in self.outputs if spec.name not in self.in_place)

    @property
    def cut_points(self) -> tuple[str, ...]:
        """Names the tensors inside a model that magnifies rounding errors, between which it is verified in parts."""
        return self.host_code.cut_points if self.host_code else ()

    def tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Checks a call's arguments, and returns its tensors in the order of `inputs`."""
        given = by_name(self.positional, args, kwargs)
        leaves: list[Any] = []
        for name, tree in self.arguments:
            if name in given:
                tree.collect(given.pop(name), name, leaves, self.order)
            elif name in self.fills:
                leaves.append(None)
            elif tree.kind != "constant" or tree.text != self.defaults.get(name):
                raise UsageError(f"The argument `{name}` is missing. {self._takes()}")
        for name, value in given.items():
            if name not in self.defaults or literal(value) != self.defaults[name]:
                raise UsageError(f"The model was compiled without `{name}`. {self._takes()}")
        if self.order == "fixed":
            extras = [name for name in kwargs if name in self.extra_keywords]
            if extras != [name for name in self.extra_keywords if name in kwargs]:
                raise out_of_order("its keyword arguments", self.extra_keywords)
        return self.filled(leaves) if self.fills else leaves

    def filled(self, tensors: Sequence[Any]) -> list[Any]:
        """Replaces each None, which marks a tensor that was left out, with an array of its fill value."""
        pairs = list(zip(self.own_inputs, tensors, strict=True))
        given = [(spec, tensor.shape) for spec, tensor in pairs if tensor is not None]
        if len(given) == len(pairs):
            return list(tensors)
        values = Sizes().bind({spec.name: spec.shape for spec, _ in given}, [shape for _, shape in given])
        return [
            np.full(spec.shape_at(values), self.fills[spec.name], spec.dtype) if tensor is None else tensor
            for spec, tensor in pairs
        ]

    def dimensions_of(self, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        """Checks the inputs' shapes, and returns the value of each dynamic dimension."""
        # Many inputs may be alike, as the layers of a key-value cache are. Checking the first of them is enough.
        firsts: dict[tuple[tuple[Size, ...], tuple[int, ...]], str] = {}
        for spec, shape in zip(self.inputs, shapes, strict=True):
            firsts.setdefault((spec.shape, tuple(shape)), spec.name)
        return self.sizes.bind({name: stated for (stated, _), name in firsts.items()}, [shape for _, shape in firsts])

    def describe(self, inputs: Sequence[Any]) -> tuple[str, ...]:
        """Returns each input's name, dtype and shape in one call, as text."""
        return tuple(str(TensorSpec.of(spec.name, array)) for spec, array in zip(self.inputs, inputs, strict=True))

    def _takes(self) -> str:
        return f"It takes: {', '.join(dict(self.arguments)) or 'nothing'}."

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.inputs))}) -> ({', '.join(map(str, self.outputs))})"


def by_name(positional: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a call's arguments by name. One beyond the named parameters is `argN`, where N is its position."""
    given = {positional[n] if n < len(positional) else f"arg{n}": value for n, value in enumerate(args)}
    for name, value in kwargs.items():
        if name in given:
            raise UsageError(f"The argument `{name}` is given twice: by position and by keyword.")
        given[name] = value
    return given
