"""Defines the recurrence of an RNN, a GRU or an LSTM, which one kernel runs for a sequence of any length.

The product of the inputs with their weights does not depend on the state, so an ordinary linear layer computes it for
all steps at once. The gates are in ONNX's order: input, output, forget and cell for an LSTM, and update, reset and new
for a GRU.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional

from runner.graph.edit import apply, cast, emit, permute, reshape
from runner.graph.nodes import Shape, arguments, aten, is_constant, shape
from runner.graph.ops import opaque
from runner.graph.ops.fused import FusedOp
from runner.graph.ops.panels import PANEL, panel_count
from runner.graph.sizes import Size, fixed

GATES: Mapping[str, int] = {"tanh": 1, "relu": 1, "gru": 3, "gru_resetting_first": 3, "lstm": 4}
"""`gru` resets the product of the state, as PyTorch does. `gru_resetting_first` resets the state itself."""
MAX_UNITS = 2048
"""With more hidden units than this, the state would not fit a kernel's scratch memory."""


def stepwise(
    projected: Tensor, weights: Tensor, bias: Tensor, initial: Tensor, lengths: Tensor | None, cell: str, reverses: bool
) -> Tensor:
    """Runs the recurrence in each direction, and returns every step's hidden state followed by the final states.

    `projected` is [time, batch, direction, gates * unit], and `weights` is [direction, gates * unit, unit]. `bias` is
    [direction, unit], and is added to the product for a GRU's new gate. `initial` is [state, direction, batch, unit],
    and the result is the same but for its first axis. The second direction runs backwards, or with `reverses` the
    first. A step past a sequence's length gives zeros, and leaves the state as it is.
    """
    steps = (functools.partial(_step, cell, *pair) for pair in zip(weights, bias, strict=True))
    runs = [
        over_time(step, projected[:, :, n], [*initial[:, n]], lengths, bool(n or reverses))
        for n, step in enumerate(steps)
    ]
    return torch.stack(runs, 1)


def over_time(
    step: Callable[..., Sequence[Tensor]], inputs: Tensor, states: list[Tensor], lengths: Tensor | None, reverses: bool
) -> Tensor:
    """Runs one direction. `step` maps an input and the states to the next states, of which the first is the output."""
    outputs = {}
    for time in range(len(inputs))[:: -1 if reverses else 1]:
        following = step(inputs[time], *states)
        is_live = None if lengths is None else (lengths > time)[:, None]
        outputs[time] = following[0] if is_live is None else torch.where(is_live, following[0], 0)
        pairs = zip(following, states, strict=True)
        states = [new if is_live is None else torch.where(is_live, new, old) for new, old in pairs]
    return torch.stack([*(outputs[time] for time in sorted(outputs)), *states])


def _step(
    cell: str, weight: Tensor, bias: Tensor, x: Tensor, hidden: Tensor, memory: Tensor | None = None
) -> list[Tensor]:
    if memory is not None:
        gate, output, forget, candidate = (x + functional.linear(hidden, weight)).chunk(4, 1)
        memory = forget.sigmoid() * memory + gate.sigmoid() * candidate.tanh()
        return [output.sigmoid() * memory.tanh(), memory]
    if GATES[cell] == 1:
        return [getattr(torch, cell)(x + functional.linear(hidden, weight))]
    gates = 2 * hidden.shape[1]
    update, reset = (x[:, :gates] + functional.linear(hidden, weight[:gates])).sigmoid().chunk(2, 1)
    product = functional.linear(hidden if cell == "gru" else reset * hidden, weight[gates:], bias)
    new = (x[:, gates:] + (reset * product if cell == "gru" else product)).tanh()
    return [new + update * (hidden - new)]


_recurrence = torch.library.custom_op("tankrun::recurrence", stepwise, mutates_args=())
_recurrence.register_fake(
    lambda x, weights, bias, initial, *_: x.new_empty((x.shape[0] + len(initial), *initial.shape[1:]))
)
RECURRENCE = torch.ops.tankrun.recurrence.default


def layer(
    x: Tensor,
    weights: tuple[Tensor, Tensor],
    biases: tuple[Tensor, Tensor] | None,
    initial: Tensor,
    lengths: Tensor | None,
    cell: str,
    *,
    reverses: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the hidden states as [time, direction, batch, unit], and the final states in the shape of `initial`.

    `x` is [time, batch, feature]. The pairs are for the input and for the state, and their first axis is the direction.
    """
    (directions, rows, units), length = weights[1].shape, x.shape[0]
    outer, inner = biases or (weights[1].new_zeros(directions, rows),) * 2
    merged = rows - units * cell.startswith("gru")
    bias = outer + functional.pad(inner[:, :merged], (0, rows - merged))
    projected = functional.linear(x, weights[0].flatten(0, 1), bias.flatten())
    projected = opaque.reshaped(projected, (*x.shape[:2], directions, rows))
    has_kernel = x.dtype != torch.float64 and isinstance(units, int) and units <= MAX_UNITS
    states = (RECURRENCE if has_kernel else stepwise)(
        projected, weights[1], inner[:, -units:], initial, lengths, cell, reverses
    )
    return opaque.narrowed(states, 0, 0, length), opaque.narrowed(states, 0, length, len(initial))


@dataclass(frozen=True)
class Recurrence(FusedOp):
    """Computes `stepwise`, with packed weights. With `has_lengths`, the last operand holds them as floats."""

    cell: str
    steps: Size
    batch: Size
    directions: int
    units: int
    reverses: bool
    has_lengths: bool

    @property
    def states(self) -> int:
        return 2 if self.cell == "lstm" else 1

    @property
    def shape(self) -> Shape:
        return self.steps + self.states, self.directions, self.batch, self.units

    @property
    def flops(self) -> Size:
        return 2 * self.steps * self.batch * self.directions * GATES[self.cell] * self.units**2

    def reference(self, *operands: Tensor) -> Tensor:
        projected, packed, bias, initial, *lengths = operands
        weights = packed.permute(0, 2, 1, 4, 3).flatten(2, 3)[:, :, : self.units].flatten(1, 2)
        return stepwise(projected, weights, bias, initial, next(iter(lengths), None), self.cell, self.reverses)


def fuse(graph: Graph) -> None:
    apply(graph, {RECURRENCE}, _fuse)


def _fuse(node: Node) -> Node | None:
    projected, weights, bias, initial, lengths, cell, reverses = arguments(node).values()
    if is_constant(node):
        return None
    (steps, batch, *_), (directions, _, units) = shape(projected), map(fixed, shape(weights))
    op = Recurrence(cell, steps, batch, directions, units, reverses, lengths is not None)
    return emit(op, projected, _packed(weights), bias, initial, *([cast(lengths, torch.float32)] if lengths else []))


def _packed(weights: Node) -> Node:
    """Packs the weights as [direction, panel of units, gate, K, unit], so that a step streams through them in order."""
    directions, rows, units = map(fixed, shape(weights))
    gates = reshape(weights, (directions, rows // units, units, units))
    gates = emit(aten.constant_pad_nd.default, gates, [0, 0, 0, -units % PANEL], 0.0)
    return permute(reshape(gates, (directions, rows // units, panel_count(units), PANEL, units)), (0, 2, 1, 4, 3))
