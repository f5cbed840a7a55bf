"""The fewest ops that fail, and of those the earliest. Every question costs a compile, so few are asked."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")

# How far apart two ops may be and still be expected to fuse. Ones further apart are found too, only more slowly.
_REACH = 24


def smallest_failing(
    ops: tuple[T, ...], fails: Callable[[tuple[T, ...]], bool], suspects: Iterable[tuple[T, ...]] = ()
) -> tuple[T, ...] | None:
    """`ops` are in execution order, and are thought to fail together. Gives None if no part of them was seen to."""
    fails = functools.cache(fails)
    found = next(filter(fails, suspects), None) or _shrunk(_first_failing_run(ops, fails), fails)
    return found if found and fails(found) else None


def _first_failing_run(ops: tuple[T, ...], fails: Callable[[tuple[T, ...]], bool]) -> tuple[T, ...]:
    """A run that ends at the first op to fail. Runs overlap what has passed, so no fusion is cut in two."""
    start, good, bad = 0, 0, len(ops)
    while bad - good > 1:
        # Layers repeat, so most faults show early, where a run is short and compiles quickly.
        middle = min((good + bad) // 2, 4 * good + 8)
        if fails(ops[start:middle]):
            bad = middle
            continue
        good, later = middle, middle - _REACH
        if later - start > bad - good and fails(ops[later:bad]):
            start = later
    return ops[start:bad]


def _shrunk(ops: tuple[T, ...], fails: Callable[[tuple[T, ...]], bool]) -> tuple[T, ...]:
    """Delta debugging, after a look at the shortest tails, since the last op is known to matter."""
    tails = (ops[-(2**power) :] for power in range((len(ops) - 1).bit_length()))
    ops = next(filter(fails, tails), ops)
    width = len(ops) // 2
    while width:
        for start in reversed(range(0, len(ops), width)):
            if (rest := ops[:start] + ops[start + width :]) and fails(rest):
                ops = rest
        width //= 2
    return ops
