"""Retries transient failures with exponential backoff."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable
from typing import TypeVar

from tank.transport import SlowError, TransientError
from tank.watchdog import LEAST_BYTES

T = TypeVar("T")

ATTEMPTS = 5
_SLOW_ATTEMPTS = 2  # Each of these has cost a whole time limit.
FIRST_PAUSE_S = 0.2
_LONGEST_PAUSE_S = 30


def persist(attempt: Callable[[], T], *, deadline: float = math.inf, progress: Callable[[], int] = lambda: 0) -> T:
    """Repeats an attempt that fails with a TransientError. `deadline` is on the monotonic clock.

    `progress` gives the bytes that have arrived. An attempt that gets `LEAST_BYTES` further than any before it is not
    counted as a failure.
    """
    failures, furthest = 0, progress()
    while True:
        try:
            return attempt()
        except TransientError as error:
            failures, furthest = 0 if progress() >= furthest + LEAST_BYTES else failures + 1, max(furthest, progress())
            attempts = _SLOW_ATTEMPTS if isinstance(error, SlowError) else ATTEMPTS
            backoff = FIRST_PAUSE_S * 2 ** (failures - 1) * random.uniform(1, 1.5)
            pause = min(max(error.wait_s, backoff), _LONGEST_PAUSE_S)
            if failures >= attempts or time.monotonic() + pause > deadline:
                raise
        time.sleep(pause)
