"""Loops that add many terms, in blocks, so that their rounding error does not grow with their length."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from runner.kernels.emitter import Kernel, Offset, Vector
from runner.kernels.functions import exp

# The levels of blocks in a loop whose length is dynamic.
_DYNAMIC_LEVELS = 2
# How many blocks' sums are added into one sum of the next level.
_FAN_IN = 32


@dataclass(frozen=True)
class Accumulation:
    """How a loop's carried vectors start afresh for a block, and how the block's then join the earlier ones."""

    restart: Callable[[Sequence[Vector]], list[Vector]]
    merge: Callable[[Sequence[Vector], Sequence[Vector]], list[Vector]]


def _zeros(sums: Sequence[Vector]) -> list[Vector]:
    return [total.kernel.vector(0.0) for total in sums]


def _add(earlier: Sequence[Vector], block: Sequence[Vector]) -> list[Vector]:
    return [a + b for a, b in zip(earlier, block, strict=True)]


def _add_rescaled(earlier: Sequence[Vector], block: Sequence[Vector]) -> list[Vector]:
    decay = exp(earlier[0] - block[0])
    return [block[0], *_add([total * decay for total in earlier[1:]], block[1:])]


SUMS = Accumulation(_zeros, _add)
SOFTMAX = Accumulation(lambda state: [state[0], *_zeros(state[1:])], _add_rescaled)
"""For an online softmax, which carries the greatest score so far, and then sums of terms that are scaled by it."""


@contextmanager
def summing_loop(
    k: Kernel,
    start: Offset,
    stop: Offset,
    step: int,
    carry: list[Vector],
    block_steps: int = _FAN_IN,
    accumulation: Accumulation = SUMS,
) -> Iterator[Offset]:
    """The same as `Kernel.loop`, for a body that adds to `carry`. No running total takes more than `block_steps`."""
    spans = [step * block_steps * _FAN_IN**level for level in range(8 if isinstance(stop, int) else _DYNAMIC_LEVELS)]

    @contextmanager
    def nest(first: Offset, last: Offset, spans: Sequence[int]) -> Iterator[Offset]:
        if not spans:
            with k.loop(first, last, step, carry) as position:
                yield position
            return
        with k.loop(first, last, spans[-1], carry) as block:
            earlier = list(carry)
            carry[:] = accumulation.restart(earlier)
            with nest(block, k.min(block + spans[-1], last), spans[:-1]) as position:
                yield position
            carry[:] = accumulation.merge(earlier, carry)

    with nest(start, stop, [span for span in spans if not isinstance(stop, int) or span < stop]) as position:
        yield position
