"""The one timer.

Engines take turns in short rounds, so that whatever else the machine does falls on all of them.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from runner.core import spans
from runner.core.options.table import Options

Engines = Mapping[str, Callable[[], object]]
Clock = Callable[[], float]
Rounds = list[list[float]]
"""An engine's samples in seconds, a list for each round."""

_ROUNDS = 20
_FEWEST_ROUNDS = 5
# Longer than OpenMP's threads spin after an op. While they do, the next engine runs several times slower.
_PAUSE_S = 0.03


@dataclass(frozen=True)
class TimingPlan:
    warmup: int
    iterations: int
    budget_s: float | None = None
    """If the iterations would take longer than this, there are fewer."""
    is_spread: bool = False
    """Whether even a lone engine pauses between rounds, so that they do not all meet one mood of the machine."""

    @classmethod
    def of(cls, options: Options, budget_s: float) -> TimingPlan:
        """The budget applies only where the user has not counted the calls."""
        is_counted = not options.given.isdisjoint({"num_iterations", "num_warmup_iterations"})
        return cls(options.num_warmup_iterations, options.num_iterations, None if is_counted else budget_s)


def time_interleaved(engines: Engines, plan: TimingPlan, clock: Clock = time.perf_counter) -> dict[str, Rounds]:
    """Every engine gets the same number of samples in each round."""
    iterations = warm_up(engines, plan, clock)
    names, samples = list(engines), {name: Rounds() for name in engines}
    for number, count in enumerate(round_sizes(iterations, min(iterations, _ROUNDS))):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            if len(names) > 1 or plan.is_spread:
                time.sleep(_PAUSE_S)
                if plan.warmup:
                    engines[name]()  # The first call after a pause finds cold caches and sleeping threads.
            with spans.span(name, "timing", round=number, calls=count):
                samples[name].append([_timed(engines[name], clock) for _ in range(count)])
    return samples


def warm_up(engines: Engines, plan: TimingPlan, clock: Clock = time.perf_counter) -> int:
    """Gives the number of timed calls that the budget allows."""
    cost = 0.0
    for call in engines.values():
        spent = [_timed(call, clock)] if plan.warmup else []
        while len(spent) < plan.warmup and sum(spent) < (plan.budget_s or math.inf) / 10:
            spent.append(_timed(call, clock))
        cost += min(spent, default=0)
    if plan.budget_s and cost:
        return min(plan.iterations, max(_FEWEST_ROUNDS, int(plan.budget_s / cost / 2)))
    return plan.iterations


def round_sizes(iterations: int, rounds: int) -> list[int]:
    return [(number + 1) * iterations // rounds - number * iterations // rounds for number in range(rounds)]


def _timed(call: Callable[[], object], clock: Clock) -> float:
    start = clock()
    call()
    return clock() - start
