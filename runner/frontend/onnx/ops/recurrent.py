"""Translates RNN, GRU and LSTM. Their usual forms have a kernel, and the others are unrolled over time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.frontend.onnx.ops.table import op
from runner.frontend.onnx.values import Untranslatable
from runner.graph.ops import recurrent

_ACTIVATIONS = {"sigmoid": torch.sigmoid, "tanh": torch.tanh, "relu": torch.relu}


@dataclass(frozen=True)
class _Direction:
    index: int
    recurrence: Tensor
    bias: Tensor | None
    activations: Sequence[Callable[[Tensor], Tensor]]

    def recur(self, hidden: Tensor, gates: slice = slice(None)) -> Tensor:
        return functional.linear(hidden, self.recurrence[gates], None if self.bias is None else self.bias[gates])


Cell = Callable[..., tuple[Tensor, ...]]
"""A cell maps a direction, one step's projected input and the states to the next states. The first is the output."""


@op("RNN", folds=False)
def rnn(*inputs: Tensor | None, **settings: Any) -> list[Tensor]:
    def cell(d: _Direction, projected: Tensor, hidden: Tensor) -> tuple[Tensor, ...]:
        return (d.activations[0](projected + d.recur(hidden)),)

    names = {name.lower() for name in settings.get("activations", ["tanh"])}
    return _translate(cell, ["tanh"], "relu" if names == {"relu"} else "tanh", *inputs, **settings)


@op("GRU", folds=False)
def gru(*inputs: Tensor | None, linear_before_reset: int = 0, **settings: Any) -> list[Tensor]:
    def cell(d: _Direction, projected: Tensor, hidden: Tensor) -> tuple[Tensor, ...]:
        (gate, activation), gates, last = d.activations, slice(2 * hidden.shape[1]), slice(2 * hidden.shape[1], None)
        update, reset = gate(projected[:, gates] + d.recur(hidden, gates)).chunk(2, 1)
        product = reset * d.recur(hidden, last) if linear_before_reset else d.recur(reset * hidden, last)
        return ((1 - update) * activation(projected[:, last] + product) + update * hidden,)

    return _translate(
        cell, ["sigmoid", "tanh"], "gru" if linear_before_reset else "gru_resetting_first", *inputs, **settings
    )


@op("LSTM", folds=False)
def lstm(*inputs: Tensor | None, input_forget: int = 0, **settings: Any) -> list[Tensor]:
    peepholes = inputs[7] if len(inputs) > 7 else None

    def cell(d: _Direction, projected: Tensor, hidden: Tensor, memory: Tensor) -> tuple[Tensor, ...]:
        def gate(scores: Tensor, position: int, memory: Tensor) -> Tensor:
            total = scores if peepholes is None else scores + peepholes[d.index].chunk(3)[position] * memory
            return d.activations[0](total)

        i, o, f, candidate = (projected + d.recur(hidden)).chunk(4, 1)
        input_gate = gate(i, 0, memory)
        forget_gate = 1 - input_gate if input_forget else gate(f, 2, memory)
        memory = forget_gate * memory + input_gate * d.activations[1](candidate)
        return gate(o, 1, memory) * d.activations[2](memory), memory

    is_plain = peepholes is None and not input_forget
    return _translate(cell, ["sigmoid", "tanh", "tanh"], "lstm", *inputs[:7], is_plain=is_plain, **settings)


def _translate(
    cell: Cell,
    defaults: list[str],
    kind: str,
    *inputs: Any,
    is_plain: bool = True,
    activations: list[str] | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    **others: Any,
) -> list[Tensor]:
    given: list[Any] = [*inputs, None, None, None, None]
    x, weights, recurrences, biases, lengths, *states = given[: 7 if kind == "lstm" else 6]
    names = [name.lower() for name in activations or defaults * len(weights)]
    if unknown := [*others, *(name for name in names if name not in _ACTIVATIONS)]:
        raise Untranslatable(f"`{unknown[0]}` has no translation")
    x = x.transpose(0, layout)
    if lengths is not None:
        is_valid = ((lengths >= 0) & (lengths <= x.shape[0])).all()
        torch._assert_async(is_valid, "each of sequence_lens must be from 0 to the number of steps")
    empty = x.new_zeros(len(weights), x.shape[1], recurrences.shape[2])
    initial = torch.stack([empty if state is None else state.transpose(0, layout) for state in states])
    biases, reverses = None if biases is None else biases.chunk(2, 1), direction == "reverse"
    if is_plain and (kind == "relu" or names[: len(defaults) * len(weights)] == defaults * len(weights)):
        sequence, finals = recurrent.layer(x, (weights, recurrences), biases, initial, lengths, kind, reverses=reverses)
    else:
        runs = []
        for n in range(len(weights)):
            own = [_ACTIVATIONS[name] for name in names[n * len(defaults) : (n + 1) * len(defaults)]]
            step = functools.partial(cell, _Direction(n, recurrences[n], biases and biases[1][n], own))
            projected = functional.linear(x, weights[n], biases and biases[0][n])
            runs.append(recurrent.over_time(step, projected, [*initial[:, n]], lengths, bool(n or reverses)))
        sequence, finals = torch.stack(runs, 1).split([len(x), len(initial)])
    finals = finals if lengths is None else torch.where(lengths[:, None] > 0, finals, 0)
    return [sequence.permute(2, 0, 1, 3) if layout else sequence, *finals.transpose(1, 1 + layout)]
