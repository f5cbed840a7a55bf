"""The one timer.

Engines take turns in short rounds, so that whatever else the machine does falls on all of them.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

Rounds = list[list[float]]
"""An engine's samples in seconds, a list for each round."""

_ROUNDS = 20
_FEWEST_ROUNDS = 5
# Longer than OpenMP's threads spin after an op. While they do, the next engine runs several times slower.
_PAUSE_S = 0.03


@dataclass(frozen=True)
class Plan:
    warmup: int
    iterations: int
    budget_s: float | None = None
    """If the iterations would take longer than this, there are fewer."""


def time_interleaved(
    engines: Mapping[str, Callable[[], object]], plan: Plan, clock: Callable[[], float] = time.perf_counter
) -> dict[str, Rounds]:
    """Every engine gets the same number of samples in each round."""

    def timed(call: Callable[[], object]) -> float:
        start = clock()
        call()
        return clock() - start

    cost = 0.0
    for call in engines.values():
        spent = [timed(call)] if plan.warmup else []
        while len(spent) < plan.warmup and sum(spent) < (plan.budget_s or math.inf) / 10:
            spent.append(timed(call))
        cost += min(spent, default=0)

    iterations = plan.iterations
    if plan.budget_s and cost:
        iterations = min(iterations, max(_FEWEST_ROUNDS, int(plan.budget_s / cost / 2)))
    rounds = min(iterations, _ROUNDS)
    names, samples = list(engines), {name: Rounds() for name in engines}
    for number in range(rounds):
        count = (number + 1) * iterations // rounds - number * iterations // rounds
        for name in names[number % len(names) :] + names[: number % len(names)]:
            if len(names) > 1:
                time.sleep(_PAUSE_S)
                if plan.warmup:
                    engines[name]()  # The first call after a pause finds cold caches and sleeping threads.
            samples[name].append([timed(engines[name]) for _ in range(count)])
    return samples
