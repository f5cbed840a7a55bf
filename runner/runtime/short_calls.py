"""Finds out whether a short call is faster on its caller's thread than on the workers, which take time to wake.

A program with dynamic sizes may have calls of both kinds. The results are the same either way.
"""

from __future__ import annotations

import math

_TRIES = 4
_SHORT_S = 1e-3


class ThreadChoice:
    """Times a few calls of one function and about one size on the workers, and then a few on the caller's thread."""

    def __init__(self) -> None:
        self.is_inline, self.is_settled = False, False
        self._calls, self._best = 0, {False: math.inf, True: math.inf}

    def record(self, was_inline: bool, seconds: float, elements: int) -> None:
        self._calls += 1
        self._best[was_inline] = min(self._best[was_inline], seconds / elements)
        if self._calls == _TRIES:
            self.is_inline = self._best[False] * elements < _SHORT_S
            self.is_settled = not self.is_inline
        elif self._calls >= 2 * _TRIES:
            self.is_inline, self.is_settled = self._best[True] < self._best[False], True
