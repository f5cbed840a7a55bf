"""What a compiled model takes and gives, and the checks that IREE leaves to its caller."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from runner.core.interface import dtypes
from runner.core.interface.sizes import Size, Sizes, evaluate, spelled
from runner.core.interface.tree import Order, Tree, literal, out_of_order
from runner.errors import UsageError


@dataclass(frozen=True)
class IndexRange:
    start: int
    stop: int

    def within(self, other: IndexRange) -> IndexRange:
        return IndexRange(max(self.start, other.start), min(self.stop, other.stop))

    def check(self, lowest: int, highest: int, subject: str) -> None:
        if lowest < self.start or highest >= self.stop:
            raise UsageError(
                f"{subject} holds the index {lowest if lowest < self.start else highest}, "
                f"and only {self.start} to {self.stop - 1} are valid."
            )


@dataclass(frozen=True)
class Guard:
    """A check on values that the model computes, for which the program returns an extra tensor of integers.

    For an index, those are its least and greatest value. For an assertion, there is one, which is 0 if it fails.
    """

    op: str
    """The op that takes the index, or the module that makes the assertion."""
    valid: IndexRange | None
    """None if that depends on a dynamic size. The program then returns its start and stop too."""
    failure: str | None = None
    """For an assertion, what has gone wrong if it fails."""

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
    """The values that it may hold, if the model uses it as an index."""
    fixed: str | None = None
    """Its values as a list, if the program is right for no others."""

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
    """The names of the parameters that may be given by position."""
    arguments: tuple[tuple[str, Tree], ...]
    """The arguments that the model was compiled with, by name, in the order of `inputs`."""
    inputs: tuple[TensorSpec, ...]
    result: Tree
    outputs: tuple[TensorSpec, ...]
    defaults: dict[str, str] = field(default_factory=dict)
    """The parameters' defaults, where they are constants. Passing one is the same as leaving it out."""
    fills: dict[str, int] = field(default_factory=dict)
    """Tensors that a call may leave out, and the value that they are then full of."""
    guards: tuple[Guard, ...] = ()
    sizes: Sizes = Sizes()
    updates: tuple[int, ...] = ()
    """The inputs that the model changes in place. Their new values are its last outputs."""
    order: Order = "any"
    """What the order of the items in its dict arguments, and of its extra keywords, means to the model."""
    extra_keywords: tuple[str, ...] = ()
    """The arguments that the model takes through `**kwargs`, in the example's order."""

    def tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """A call's tensors, in the order of `inputs`."""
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
        """With arrays in place of the Nones, which stand for tensors that were left out."""
        pairs = list(zip(self.inputs, tensors, strict=True))
        given = [(spec, tensor.shape) for spec, tensor in pairs if tensor is not None]
        if len(given) == len(pairs):
            return list(tensors)
        values = Sizes().bind({spec.name: spec.shape for spec, _ in given}, [shape for _, shape in given])
        return [
            np.full(spec.shape_at(values), self.fills[spec.name], spec.dtype) if tensor is None else tensor
            for spec, tensor in pairs
        ]

    def dimensions_of(self, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        """Checks the inputs' shapes, and gives the value of each dynamic dimension."""
        return self.sizes.bind({spec.name: spec.shape for spec in self.inputs}, shapes)

    def _takes(self) -> str:
        return f"It takes: {', '.join(dict(self.arguments)) or 'nothing'}."

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.inputs))}) -> ({', '.join(map(str, self.outputs))})"


def by_name(positional: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Names a call's arguments. Those beyond the named parameters are arg0, arg1 and so on by their position."""
    given = {positional[n] if n < len(positional) else f"arg{n}": value for n, value in enumerate(args)}
    for name, value in kwargs.items():
        if name in given:
            raise UsageError(f"The argument `{name}` is given twice: by position and by keyword.")
        given[name] = value
    return given
