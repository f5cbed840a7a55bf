"""Loops that add many terms, in blocks, so that their rounding error does not grow with their length."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from runner.codegen.kernels.emitter import Kernel, Offset, Vector

# A loop whose length is dynamic has the levels of blocks that this length would have.
_USUAL_LONGEST = 2**21
# How many blocks' sums are added into one sum of the next level.
_FAN_IN = 16


@dataclass(frozen=True)
class Accumulation:
    """How a loop's carried vectors start afresh for a block, and how the block's then join the earlier ones."""

    restart: Callable[[Sequence[Vector]], list[Vector]]
    merge: Callable[[Sequence[Vector], Sequence[Vector]], list[Vector]]


def _zeros(sums: Sequence[Vector]) -> list[Vector]:
    return [total.kernel.vector(0.0) for total in sums]


def _add(earlier: Sequence[Vector], block: Sequence[Vector]) -> list[Vector]:
    return [a + b for a, b in zip(earlier, block, strict=True)]


SUMS = Accumulation(_zeros, _add)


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
    length = stop if isinstance(stop, int) else _USUAL_LONGEST
    spans = itertools.takewhile(length.__gt__, (step * block_steps * _FAN_IN**level for level in itertools.count()))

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

    with nest(start, stop, [*spans]) as position:
        yield position
