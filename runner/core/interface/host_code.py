"""Describes and runs the code that joins a model's stages, where its sizes or its control flow depend on its data.

A stage is a compiled function whose sizes all follow from its inputs' shapes. The host code is a list of steps, which
name the tensors that they read and write:

op          reads                                           writes
call        a stage's inputs                                its outputs
if          a condition                                     the outputs of its first body, or else of its second
loop        a trip count, a condition and the first values  the last values, and then each iteration's other outputs
cut_point   a tensor                                        the same tensor, or in verification the original's

Any other op is one of `selections.SELECTIONS`. A loop's body takes the iteration's number and the values. It gives the
condition, the next values and its other outputs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from runner.core.interface import selections
from runner.core.interface.arrays import Array
from runner.core.interface.dtypes import numpy_dtype
from runner.core.interface.sizes import Size, Sizes, evaluate
from runner.errors import AssumptionError, UsageError

CALL, IF, LOOP, CUT_POINT = "call", "if", "loop", "cut_point"

CallStage = Callable[[str, list[Array]], Sequence[Array]]


@dataclass(frozen=True)
class Definitions:
    """Names some tensors, and gives the shapes that later steps were compiled for."""

    names: tuple[str, ...]
    shapes: tuple[tuple[Size, ...], ...] = ()
    """This is empty if the shapes need no check, as a stage's outputs do not."""
    dtypes: tuple[str, ...] = ()
    sizes: Sizes = Sizes()
    """These dimensions get their values from the tensors' shapes, and these conditions can then be checked."""

    @functools.cached_property
    def bind(self) -> Callable[[tuple[tuple[str, int], ...], tuple[tuple[int, ...], ...]], dict[str, int]]:
        """Returns a function that checks the tensors' shapes, given the dimensions so far, and adds the new ones."""
        stated, new = dict(zip(self.names, self.shapes, strict=True)), {item.name for item in self.sizes.dimensions}

        @functools.lru_cache(1024)  # A loop may have other sizes in each iteration.
        def bind(known: tuple[tuple[str, int], ...], shapes: tuple[tuple[int, ...], ...]) -> dict[str, int]:
            return self.sizes.bind(stated, shapes, {name: size for name, size in known if name not in new})

        return bind


@dataclass(frozen=True)
class HostStep:
    op: str
    label: str
    """For a call, this is the stage's name. Otherwise it says which of the model's ops the step is."""
    inputs: tuple[str, ...]
    outputs: Definitions
    dimensions: tuple[str, ...] = ()
    """A stage's last inputs are arrays whose lengths are these dimensions."""
    bodies: tuple[HostCode, ...] = ()


@dataclass(frozen=True)
class HostCode:
    inputs: Definitions
    steps: tuple[HostStep, ...]
    outputs: tuple[str, ...]

    @functools.cached_property
    def cut_points(self) -> tuple[str, ...]:
        return tuple(sorted(step.label for step in self.steps if step.op == CUT_POINT))

    def run(self, inputs: Sequence[Array], call: CallStage) -> list[Array]:
        """Runs the model. The inputs may be followed by the original's value at each cut point.

        The run then goes on from those values, and its own values at the cut points follow its outputs.
        """
        count = len(self.inputs.names)
        run = _Run(call, given := dict(zip(self.cut_points, inputs[count:], strict=False)))
        return [*run.body(self, inputs[:count], "the model"), *(run.at_cut_points[label] for label in given)]


class _Run:
    """Holds the tensors and the dimensions of one call of a model."""

    def __init__(self, call: CallStage, given: Mapping[str, Array]) -> None:
        self._call, self._tensors, self._dimensions = call, dict[str, Array](), dict[str, int]()
        self._given, self.at_cut_points = given, dict[str, Array]()

    def body(self, code: HostCode, inputs: Sequence[Array], label: str) -> list[Array]:
        self._define(code.inputs, inputs, label)
        for step in code.steps:
            self._define(step.outputs, self._results(step, [self._tensors[name] for name in step.inputs]), step.label)
        return [self._tensors[name] for name in code.outputs]

    def _results(self, step: HostStep, inputs: list[Array]) -> Sequence[Array]:
        if step.op == CALL:
            lengths = [selections.of_size(self._dimensions[name]) for name in step.dimensions]
            return self._call(step.label, inputs + lengths)
        if step.op == CUT_POINT:
            self.at_cut_points[step.label] = inputs[0]
            return [self._given.get(step.label, inputs[0])]
        if step.op == IF:
            return self.body(step.bodies[0 if inputs[0].item() else 1], [], step.label)
        return self._loop(step, *inputs) if step.op == LOOP else selections.SELECTIONS[step.op](*inputs)

    def _loop(self, step: HostStep, limit: Array, condition: Array, *first: Array) -> list[Array]:
        values, rows = list(first), list[list[Array]]()
        while len(rows) < limit.item() and condition.item():
            condition, *results = self.body(step.bodies[0], [np.array(len(rows), np.int64), *values], step.label)
            values = results[: len(first)]
            rows.append(results[len(first) :])
        if rows:
            return [*values, *map(np.stack, zip(*rows, strict=True))]
        others = [*zip(step.outputs.shapes, step.outputs.dtypes, strict=True)][len(first) :]
        shapes = [[0, *(evaluate(size, self._dimensions) for size in shape[1:])] for shape, _ in others]
        return [*values, *(np.empty(shape, numpy_dtype(own[1])) for shape, own in zip(shapes, others, strict=True))]

    def _define(self, definitions: Definitions, arrays: Sequence[Array], label: str) -> None:
        self._tensors.update(zip(definitions.names, arrays, strict=True))
        if definitions.shapes:
            try:
                self._dimensions = definitions.bind((*self._dimensions.items(),), tuple([x.shape for x in arrays]))
            except UsageError as error:
                problem = str(error).partition("\n")[0]
                raise AssumptionError(
                    f"With these inputs, {label} gives sizes that tracing ruled out. {problem}\n"
                    "Compile the model again with these inputs as the example."
                ) from error
