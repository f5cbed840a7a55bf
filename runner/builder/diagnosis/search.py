"""Finds the fewest and earliest ops that still fail. Each test of some ops costs a compile, so few are made."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")

# Ops up to this far apart are expected to fuse. Ones further apart are found too, only more slowly.
_REACH = 24


def smallest_failing(
    ops: tuple[T, ...], fails: Callable[[tuple[T, ...]], bool], suspects: Iterable[tuple[T, ...]] = ()
) -> tuple[T, ...] | None:
    """Returns a minimal failing part of `ops`, which are in execution order, or None if no part was seen to fail."""
    fails = functools.cache(fails)
    found = next(filter(fails, suspects), None) or _shrunk(_first_failing_range(ops, fails), fails)
    return found if found and fails(found) else None


def _first_failing_range(ops: tuple[T, ...], fails: Callable[[tuple[T, ...]], bool]) -> tuple[T, ...]:
    """Bisects for a range that ends at the first failing op. Ranges overlap, so that no fusion is cut in two."""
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
    """Shrinks a range by delta debugging. It tries short suffixes first, since the last op is known to matter."""
    suffixes = (ops[-(2**power) :] for power in range((len(ops) - 1).bit_length()))
    ops = next(filter(fails, suffixes), ops)
    width = len(ops) // 2
    while width:
        for start in reversed(range(0, len(ops), width)):
            if (rest := ops[:start] + ops[start + width :]) and fails(rest):
                ops = rest
        width //= 2
    return ops
