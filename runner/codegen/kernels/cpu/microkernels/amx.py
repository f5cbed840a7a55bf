"""Multiplies whole tiles with x86's AMX, for a microkernel that names such an instruction.

A tile register holds 16 rows of 16 lanes. Sixteen steps of a panel of weights are such a tile as they lie in memory.
So are 16 rows of the input if they are evenly spaced, and otherwise they are copied first. Tiles 0 to 3 hold two by two
tiles of sums, 4 and 5 the input, and 6 and 7 the weights.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Generic

from runner.codegen.kernels.cpu.microkernels.contract import Matrix, Microkernel, Sums
from runner.codegen.kernels.values import Offset, R, Vector
from runner.core.targets.cpu_features import ASK_FOR_AMX

SIDE = 16
ROWS, VECTORS = 2 * SIDE, 2
MAX_STEPS = 256
"""One call of `Amx.accumulate` takes at most this many steps along K."""

_ROW_BYTES = 4 * SIDE
# These are the words of the configuration: the palette, and then each tile's bytes in a row and its number of rows.
_CONFIGURATION = [1, 0, 0, 0, *[0x10001 * _ROW_BYTES] * 4, 0, 0, 0, 0, *[0x1010101 * SIDE] * 2, 0, 0]
# A thread whose tiles are not configured yet asks Linux for them, so that the program also runs in IREE's own tools.
_CONFIGURE = (
    "sttilecfg ($1); cmpb $$0, ($1); jne 1f; movl $${}, %eax; movl $${}, %edi; movl $${}, %esi; syscall; "
    "1: ldtilecfg ($0)"
).format(*ASK_FOR_AMX)


class Amx(Generic[R, Sums]):
    """Computes ROWS by VECTORS vectors of sums at a time. Creating one configures the tiles."""

    def __init__(self, microkernel: Microkernel[R, Sums], a: Matrix[R], b: Matrix[R]) -> None:
        self.k, self._microkernel, self._a, self._b = (k := microkernel.k), microkernel, a, b
        self._sums, self._copies = k.scratch(ROWS * VECTORS * SIDE), k.scratch(ROWS * MAX_STEPS)
        words = Vector(
            k, k.constant(f"dense<[{', '.join(f'0x{word:08X}' for word in _CONFIGURATION)}]>", k.vector_type)
        )
        self._sums.store(0, words)
        clobbers = ("rax", "rcx", "rsi", "rdi", "r11", "flags")
        k.assembly(_CONFIGURE, self._sums.address(0), self._sums.address(SIDE), clobbers=clobbers)

    def start(self, rows: Sequence[Offset]) -> None:
        """Clears the sums, for the rows of the input that begin at these offsets."""
        k, self._halves = self.k, [rows[:SIDE], rows[SIDE:]]
        gaps = ([row - (half[0] + (half[1] - half[0]) * n) for n, row in enumerate(half)] for half in self._halves)
        self._are_uneven = [k.less(0, reduce(k.max, (k.max(gap, 0 - gap) for gap in own))) for own in gaps]
        for tile in range(4):
            k.assembly(f"tilezero %tmm{tile}")

    def accumulate(
        self, first: Offset, panels: Sequence[Offset], steps: int, prefetch: Callable[[Offset], None]
    ) -> None:
        """Adds the products of that many lanes of each row, from `first` on, with the weights at `panels`."""
        k, inputs = self.k, [self._evenly_spaced(half, first, steps) for half in range(2)]
        with k.loop(0, steps, SIDE) as step:
            prefetch(step)
            for i, (address, stride) in enumerate(inputs):
                k.assembly(f"tileloadd ($0,$1,1), %tmm{4 + i}", address + step * 4, stride)
                for j, panel in enumerate(panels):
                    if i == 0:
                        k.assembly(
                            f"tileloadd ($0,$1,1), %tmm{6 + j}", self._b.address(panel + step * SIDE), _ROW_BYTES
                        )
                    k.assembly(f"{self._microkernel.on_tiles} %tmm{6 + j}, %tmm{4 + i}, %tmm{2 * i + j}")

    def finish(self) -> Callable[[Offset, int], Sums]:
        """Returns a function that gives the sums of a row and a vector."""
        k, sums = self.k, self._sums
        for i, j in itertools.product(range(2), range(VECTORS)):
            corner = sums.address((i * ROWS + j) * SIDE)
            k.assembly(f"tilestored %tmm{2 * i + j}, ($0,$1,1)", corner, VECTORS * _ROW_BYTES)
        return lambda row, j: k.bitcast(sums.load((row * VECTORS + j) * SIDE), self._microkernel.zero())

    def _evenly_spaced(self, half: int, first: Offset, steps: int) -> tuple[Offset, Offset]:
        """Returns the address of one half's rows and the bytes between them, after copying them if need be."""
        k, rows, is_uneven, start = self.k, self._halves[half], self._are_uneven[half], half * SIDE * steps
        k.branch(is_uneven, partial(self._copy, [row + first for row in rows], start, steps))
        address = k.pick(is_uneven, self._copies.address(start), self._a.address(rows[0] + first))
        return address, k.pick(is_uneven, steps, rows[1] - rows[0]) * 4

    def _copy(self, rows: Sequence[Offset], start: int, steps: int) -> None:
        k = self.k
        with k.loop(0, steps, SIDE) as step:
            for n, row in enumerate(rows):
                self._copies.store(start + n * steps + step, k.bitcast(self._a.load(row + step), k.vector(0.0)))
