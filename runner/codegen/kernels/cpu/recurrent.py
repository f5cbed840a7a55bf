"""Generates the recurrence of an RNN, a GRU or an LSTM. A task takes a few sequences through time in one direction.

Each step is a small GEMM of the hidden states and the weights. A register tile holds every gate of some units, so the
cell's arithmetic follows at once. The states stay in the task's scratch memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial

from runner.codegen.kernels.cpu.tiles import add_outer_product, lane_counts, sweep
from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.functions import at_least, sigmoid, tanh
from runner.codegen.kernels.values import Buffer, Offset, Vector, ceil_div
from runner.core.targets.cpu import VectorUnit
from runner.graph.ops.panels import PANEL, panel_count
from runner.graph.ops.recurrent import GATES, Recurrence

_MAX_ROWS = 3

Finish = Callable[[int, Offset, int, Sequence[Vector]], None]
"""This is given a row, the first of some units, their number, and each gate's product for them."""


def recurrence(k: Kernel, op: Recurrence, unit: VectorUnit) -> None:
    most = min(op.batch, _MAX_ROWS) if isinstance(op.batch, int) else _MAX_ROWS
    layer = _RecurrentLayer(k, op, unit, most)
    is_alone = (
        most > 1 and (not isinstance(op.batch, int) or op.batch % most == 1) and k.less(op.batch, layer.first + 2)
    )
    k.branch(is_alone, partial(layer.run, 1), partial(layer.run, most))


class _RecurrentLayer:
    def __init__(self, k: Kernel, op: Recurrence, unit: VectorUnit, rows: int) -> None:
        self.k, self.op, self.gates, self.registers = k, op, GATES[op.cell], unit.tile[0] * unit.tile[1]
        self.padded = panel_count(op.units) * PANEL
        self.projected = k.bind(op.steps * op.batch * op.directions * self.gates * op.units)
        self.weights = k.bind(op.directions * self.padded * self.gates * op.units)
        self.bias, self.initial = (
            k.bind(op.directions * op.units),
            k.bind(op.states * op.directions * op.batch * op.units),
        )
        self.lengths, self.result = k.bind(op.batch) if op.has_lengths else None, k.bind(op.size)
        self.direction, tile = k.tasks(op.directions, ceil_div(op.batch, rows))
        self.first = tile * rows
        # The hidden state has two copies, which the steps read and write in turn.
        self.hidden, self.memory = k.scratch(2 * rows * self.padded), k.scratch(rows * self.padded)
        self.updates = k.scratch(rows * self.padded) if op.cell == "gru_resetting_first" else self.memory

    def run(self, count: int) -> None:
        """Runs this many sequences. Any that are past the end of the batch repeat the last one."""
        k, op, size = self.k, self.op, count * self.padded
        self.rows = [k.min(self.first + n, op.batch - 1) for n in range(count)]
        self.each_state(
            0, lambda state, at, buffer, own, lanes: buffer.store(own, self.initial.load(self.at(state, *at), lanes))
        )
        with k.loop(0, op.steps) as step:
            backwards = k.less(0, self.direction) if op.directions > 1 else op.reverses
            self.time = k.pick(backwards, op.steps - 1 - step, step)
            self.old, self.new = step % 2 * size, (step + 1) % 2 * size
            if op.cell == "gru_resetting_first":
                self.multiply(self.hidden, self.old, range(2), self.reset)
                self.multiply(self.memory, 0, range(2, 3), self.gru_after_reset)
            else:
                self.multiply(
                    self.hidden,
                    self.old,
                    range(self.gates),
                    {"lstm": self.lstm, "gru": self.gru}.get(op.cell, self.rnn),
                )
        self.each_state(
            op.steps % 2 * size,
            lambda state, at, buffer, own, lanes: self.result.store(
                self.at(op.steps + state, *at), buffer.load(own), lanes
            ),
        )

    def each_state(
        self, hidden_start: Offset, copy: Callable[[int, tuple[int, Offset], Buffer, Offset, int], None]
    ) -> None:
        def vector(unit: Offset, lanes: int) -> None:
            states = [(self.hidden, hidden_start), (self.memory, 0)][: self.op.states]
            for (state, (buffer, start)), row in itertools.product(enumerate(states), range(len(self.rows))):
                copy(state, (row, unit), buffer, start + row * self.padded + unit, lanes)

        sweep(self.k, self.op.units, self.k.lanes, vector)

    def at(self, time: Offset, row: int, unit: Offset) -> Offset:
        """Returns an offset in the result, or in the initial states."""
        op = self.op
        return ((time * op.directions + self.direction) * op.batch + self.rows[row]) * op.units + unit

    def multiply(self, states: Buffer, start: Offset, gates: range, finish: Finish) -> None:
        k, op, rows = self.k, self.op, range(len(self.rows))
        vectors = 1 << max(1, self.registers // (len(gates) * len(rows))).bit_length() - 1

        def tile(first: Offset, width: int) -> None:
            units = [(first + n * k.lanes, lanes) for n, lanes in enumerate(lane_counts(width, k.lanes))]
            panels = [(self.direction * self.padded + unit // PANEL * PANEL) * self.gates for unit, _ in units]
            starts = [
                (panel + gate * PANEL) * op.units + own[0] % PANEL
                for panel, own in zip(panels, units, strict=True)
                for gate in gates
            ]
            acc = [k.vector(0.0)] * (len(rows) * len(starts))
            with k.loop(0, op.units, carry=acc) as p:
                column = [partial(states.broadcast, start + row * self.padded + p) for row in rows]
                add_outer_product(acc, column, [self.weights.load(at + p * PANEL) for at in starts], k.fma)
            for n, (row, (unit, lanes)) in enumerate(itertools.product(rows, units)):
                finish(row, unit, lanes, acc[n * len(gates) :][: len(gates)])

        sweep(k, op.units, vectors * k.lanes, tile)

    def input(self, row: int, gate: int, unit: Offset, lanes: int) -> Vector:
        op = self.op
        position = (self.time * op.batch + self.rows[row]) * op.directions + self.direction
        return self.projected.load((position * self.gates + gate) * op.units + unit, lanes)

    def if_live(self, row: int, live: Vector, otherwise: Vector | float) -> Vector:
        """Returns `live` unless this step is past the end of the row's sequence."""
        if not self.lengths:
            return live
        return self.k.where_less(self.k.to_float(self.time), self.lengths.broadcast(self.rows[row]), live, otherwise)

    def previous(self, row: int, unit: Offset) -> Vector:
        return self.hidden.load(self.old + row * self.padded + unit)

    def emit_hidden(self, row: int, unit: Offset, lanes: int, hidden: Vector) -> None:
        self.hidden.store(self.new + row * self.padded + unit, self.if_live(row, hidden, self.previous(row, unit)))
        self.result.store(self.at(self.time, row, unit), self.if_live(row, hidden, 0.0), lanes)

    def rnn(self, row: int, unit: Offset, lanes: int, products: Sequence[Vector]) -> None:
        total = products[0] + self.input(row, 0, unit, lanes)
        self.emit_hidden(row, unit, lanes, tanh(total) if self.op.cell == "tanh" else at_least(total, 0.0))

    def lstm(self, row: int, unit: Offset, lanes: int, products: Sequence[Vector]) -> None:
        gate, output, forget, candidate = (own + self.input(row, n, unit, lanes) for n, own in enumerate(products))
        old = self.memory.load(at := row * self.padded + unit)
        memory = self.k.fma(sigmoid(forget), old, sigmoid(gate) * tanh(candidate))
        self.memory.store(at, self.if_live(row, memory, old))
        self.emit_hidden(row, unit, lanes, sigmoid(output) * tanh(memory))

    def gru(self, row: int, unit: Offset, lanes: int, products: Sequence[Vector]) -> None:
        update, reset = (sigmoid(products[n] + self.input(row, n, unit, lanes)) for n in range(2))
        self.blend(row, unit, lanes, update, reset * (products[2] + self.new_bias(unit, lanes)))

    def reset(self, row: int, unit: Offset, lanes: int, products: Sequence[Vector]) -> None:
        update, reset = (sigmoid(products[n] + self.input(row, n, unit, lanes)) for n in range(2))
        self.updates.store(row * self.padded + unit, update)
        self.memory.store(row * self.padded + unit, reset * self.previous(row, unit))

    def gru_after_reset(self, row: int, unit: Offset, lanes: int, products: Sequence[Vector]) -> None:
        self.blend(
            row, unit, lanes, self.updates.load(row * self.padded + unit), products[0] + self.new_bias(unit, lanes)
        )

    def new_bias(self, unit: Offset, lanes: int) -> Vector:
        return self.bias.load(self.direction * self.op.units + unit, lanes)

    def blend(self, row: int, unit: Offset, lanes: int, update: Vector, recurrent: Vector) -> None:
        new = tanh(self.input(row, 2, unit, lanes) + recurrent)
        self.emit_hidden(row, unit, lanes, self.k.fma(update, self.previous(row, unit) - new, new))
