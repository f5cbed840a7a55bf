"""Trying again, with growing pauses."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable
from typing import TypeVar

from tank.transports import TransientError

T = TypeVar("T")

ATTEMPTS = 5
FIRST_PAUSE_S = 0.2
_LONGEST_PAUSE_S = 30


def persist(attempt: Callable[[], T], *, deadline: float = math.inf, progress: Callable[[], int] = lambda: 0) -> T:
    """An attempt that gets further than any before it is not counted. `deadline` is on the monotonic clock."""
    failures, furthest = 0, progress()
    while True:
        try:
            return attempt()
        except TransientError as error:
            failures, furthest = 0 if progress() > furthest else failures + 1, max(furthest, progress())
            pause = min(
                max(error.wait_s, FIRST_PAUSE_S * 2 ** (failures - 1) * random.uniform(1, 1.5)), _LONGEST_PAUSE_S
            )
            if failures >= ATTEMPTS or time.monotonic() + pause > deadline:
                raise
        time.sleep(pause)
