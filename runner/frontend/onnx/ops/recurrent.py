"""Translates RNN, GRU and LSTM by unrolling them over time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.frontend.onnx.ops.table import op
from runner.frontend.onnx.values import Untranslatable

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

    return _unroll(cell, ["tanh"], 1, *inputs, **settings)


@op("GRU", folds=False)
def gru(*inputs: Tensor | None, linear_before_reset: int = 0, **settings: Any) -> list[Tensor]:
    def cell(d: _Direction, projected: Tensor, hidden: Tensor) -> tuple[Tensor, ...]:
        (gate, activation), gates, last = d.activations, slice(2 * hidden.shape[1]), slice(2 * hidden.shape[1], None)
        update, reset = gate(projected[:, gates] + d.recur(hidden, gates)).chunk(2, 1)
        recurrent = reset * d.recur(hidden, last) if linear_before_reset else d.recur(reset * hidden, last)
        return ((1 - update) * activation(projected[:, last] + recurrent) + update * hidden,)

    return _unroll(cell, ["sigmoid", "tanh"], 1, *inputs, **settings)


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

    return _unroll(cell, ["sigmoid", "tanh", "tanh"], 2, *inputs[:7], **settings)


def _unroll(
    cell: Cell,
    defaults: list[str],
    state_count: int,
    *inputs: Any,
    activations: list[str] | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    **others: Any,
) -> list[Tensor]:
    given: list[Any] = [*inputs, None, None, None, None]
    x, weights, recurrences, biases, lengths, *initial = given[: 5 + state_count]
    names = [name.lower() for name in activations or defaults * len(weights)]
    if unknown := [*others, *(name for name in names if name not in _ACTIVATIONS)]:
        raise Untranslatable(f"`{unknown[0]}` has no translation")
    if layout:
        x, initial = x.transpose(0, 1), [None if state is None else state.transpose(0, 1) for state in initial]

    sequences, finals = [], []
    for n in range(len(weights)):
        input_bias, bias = (None, None) if biases is None else biases[n].chunk(2)
        own = names[n * len(defaults) : (n + 1) * len(defaults)]
        d = _Direction(n, recurrences[n], bias, [_ACTIVATIONS[name] for name in own])
        states = [x.new_zeros(x.shape[1], recurrences.shape[2]) if state is None else state[n] for state in initial]
        projected, outputs = functional.linear(x, weights[n], input_bias), {}
        for time in range(len(x))[:: -1 if n or direction == "reverse" else 1]:
            following = cell(d, projected[time], *states)
            if lengths is None:
                outputs[time], states = following[0], list(following)
            else:
                is_live = (lengths > time).unsqueeze(1)
                outputs[time] = torch.where(is_live, following[0], 0)
                states = [torch.where(is_live, new, old) for new, old in zip(following, states, strict=True)]
        sequences.append(torch.stack([outputs[time] for time in sorted(outputs)]))
        finals.append(states if lengths is None else [torch.where(lengths.unsqueeze(1) > 0, s, 0) for s in states])

    sequence = torch.stack(sequences, 1)
    states = [torch.stack(state, layout) for state in zip(*finals, strict=True)]
    return [sequence.permute(2, 0, 1, 3) if layout else sequence, *states]
