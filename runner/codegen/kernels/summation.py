"""Emits loops that add many terms in blocks, so that the rounding error does not grow with their length."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.values import Offset, Vector

# A loop whose length is dynamic has the levels of blocks that this length would have.
_ASSUMED_LENGTH = 2**21
# The sums of this many blocks are added into one sum of the next level.
_FAN_IN = 16


@dataclass(frozen=True)
class Accumulation:
    """Says how a loop's accumulators restart for a block, and how they are then merged with the earlier ones."""

    restart: Callable[[Sequence[Vector]], list[Vector]]
    merge: Callable[[Sequence[Vector], Sequence[Vector]], list[Vector]]


SUMS = Accumulation(
    restart=lambda sums: [total.kernel.vector(0.0) for total in sums],
    merge=lambda earlier, block: [a + b for a, b in zip(earlier, block, strict=True)],
)


@contextmanager
def summing_loop(
    k: Kernel,
    start: Offset,
    stop: Offset,
    step: int,
    carry: list[Any],
    block_steps: int = _FAN_IN,
    accumulation: Accumulation = SUMS,
) -> Iterator[Offset]:
    """Emits a `Kernel.loop` whose body adds to `carry`. No accumulator takes more than `block_steps` iterations."""
    length = stop if isinstance(stop, int) else _ASSUMED_LENGTH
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
