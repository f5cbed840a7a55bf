"""Rewrites PyTorch's recurrent layers in terms of `graph.ops.recurrent`, so that their length may be dynamic."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph
from torch.overrides import TorchFunctionMode

from runner.graph.nodes import aten
from runner.graph.ops import recurrent
from runner.graph.passes.decompositions.registry import FALLBACKS, replaces

# This is where each gate, in our order, is among PyTorch's.
_ORDERS = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "tanh": (0,), "relu": (0,)}


def _layers(
    cell: str,
    x: Tensor,
    hidden: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    count: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    batch_first: bool,
) -> Any:
    directions, each = 1 + is_bidirectional, 2 + 2 * has_biases
    if (dropout and is_training) or len(parameters) != count * directions * each:  # An LSTM may have projections too.
        return torch._decomp.decomposition_table[_OPS[cell]](
            x, hidden, parameters, has_biases, count, dropout, is_training, is_bidirectional, batch_first
        )
    initial = torch.stack([hidden] if isinstance(hidden, Tensor) else [*hidden])
    x, finals = x.transpose(0, 1) if batch_first else x, []
    reordered = [torch.cat([p.chunk(len(_ORDERS[cell]))[gate] for gate in _ORDERS[cell]]) for p in parameters]
    for n in range(count):
        own = reordered[n * directions * each :][: directions * each]
        stacked: Any = tuple(torch.stack(own[kind::each]) for kind in range(each))
        first = initial[:, n * directions : (n + 1) * directions]
        x, final = recurrent.layer(x, stacked[:2], stacked[2:] or None, first, None, cell)
        x = x.transpose(1, 2).flatten(2)
        finals.append(final)
    return x.transpose(0, 1) if batch_first else x, *torch.cat(finals, 1)


class WhileTracing(TorchFunctionMode):
    """Rewrites the layers as the model calls them. To find their results' shapes, PyTorch would fix their length."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        cell = next((cell for cell in _OPS if func is _FUNCTIONS[cell]), None)
        is_unpacked = cell and not kwargs and isinstance(args[3], bool)
        return _layers(cell, *args) if cell and is_unpacked else func(*args, **(kwargs or {}))


def is_recurrent(graph: Graph) -> bool:
    return any(node.target in (recurrent.RECURRENCE, *_OPS.values()) for node in graph.nodes)


_OPS = {"lstm": aten.lstm.input, "gru": aten.gru.input, "tanh": aten.rnn_tanh.input, "relu": aten.rnn_relu.input}
_FUNCTIONS = {"lstm": torch.lstm, "gru": torch.gru, "tanh": torch.rnn_tanh, "relu": torch.rnn_relu}
for _cell, _op in _OPS.items():
    replaces(_op)(partial(_layers, _cell))
replaces(recurrent.RECURRENCE, table=FALLBACKS)(recurrent.stepwise)
