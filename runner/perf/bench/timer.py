"""Times calls. Engines take turns in short rounds, so that changes in machine load affect all of them alike."""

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
"""An engine's samples are in seconds, with a list for each round."""

_ROUNDS = 20
_FEWEST_ROUNDS = 5
# The pause outlasts the spinning of OpenMP's threads after an op, which makes the next engine several times slower.
_PAUSE_S = 0.03


@dataclass(frozen=True)
class TimingPlan:
    warmup: int
    iterations: int
    budget_s: float | None = None
    """If the iterations would take longer than this, there are fewer."""
    always_pauses: bool = False
    """If this is set, even a lone engine pauses between rounds, so that they see different machine load."""

    @classmethod
    def of(cls, options: Options, budget_s: float) -> TimingPlan:
        """Reads the counts from the options. The budget applies only if the user has set neither of them."""
        is_counted = not options.given.isdisjoint({"num_iterations", "num_warmup_iterations"})
        return cls(options.num_warmup_iterations, options.num_iterations, None if is_counted else budget_s)


def time_interleaved(engines: Engines, plan: TimingPlan, clock: Clock = time.perf_counter) -> dict[str, Rounds]:
    """Returns each engine's samples. Within a round, every engine gets the same number of them."""
    iterations = warm_up(engines, plan, clock)
    names, samples = list(engines), {name: Rounds() for name in engines}
    for number, count in enumerate(round_sizes(iterations, min(iterations, _ROUNDS))):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            if len(names) > 1 or plan.always_pauses:
                time.sleep(_PAUSE_S)
                if plan.warmup:
                    engines[name]()  # The first call after a pause finds cold caches and sleeping threads.
            with spans.span(name, "timing", round=number, calls=count):
                samples[name].append([_timed(engines[name], clock) for _ in range(count)])
    return samples


def warm_up(engines: Engines, plan: TimingPlan, clock: Clock = time.perf_counter) -> int:
    """Makes the warm-up calls, and returns the number of timed calls that the budget allows."""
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
