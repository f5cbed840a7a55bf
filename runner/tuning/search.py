"""Which of a site's schedules to try next: the generator's cost model, corrected by the timings so far.

The correction is a Gaussian process over the logarithm of the gain, in which schedules are alike as far as their
knobs are near each other. The next to try is the one with the greatest expected improvement on the best.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from runner.core.interface.arrays import Array
from runner.core.schedules import KernelConfig, Knobs

_SPREAD, _NOISE = 0.08, 0.025
_REACH = 2.5
"""How many settings apart two schedules are when their errors have a third in common."""
_WORST = math.log(0.75)
"""A failure counts as this, as does any greater loss, which would else drown the differences that matter."""


class Search:
    def __init__(self, knobs: Knobs) -> None:
        self.knobs, self.choices = knobs, knobs.choices()
        settings = [knobs.settings(choice) for choice in self.choices]
        self._positions = {choice: position for position, choice in enumerate(self.choices)}
        self._places = np.array([[own.index(item[name]) for name, own in knobs.offered.items()] for item in settings])
        self._prior = np.log(knobs.cost(knobs.default) / np.array([knobs.cost(item) for item in settings]))

    def proposals(self, gains: Mapping[KernelConfig, float | None], count: int) -> list[tuple[KernelConfig, float]]:
        """Untried schedules, each with the share of the site's time that trying it is expected to save."""
        seen, proposed = self._seen(gains), list[tuple[KernelConfig, float]]()
        while len(proposed) < count and len(seen) < len(self.choices):
            mean, deviation = self._belief(seen)
            hopes = _expected_excess(mean - mean[[*seen]].max(), deviation)
            hopes[[*seen]] = -1
            best = int(hopes.argmax())
            proposed.append((self.choices[best], float(hopes[best])))
            seen[best] = mean[best]  # As if it had done just as believed, so that the next is unlike it.
        return proposed

    def leaders(self, gains: Mapping[KernelConfig, float | None]) -> list[KernelConfig]:
        """Those that were faster than the default, best first. A lucky timing counts less if its like were slow."""
        mean, _ = self._belief(self._seen(gains))
        faster = [choice for choice, gain in gains.items() if choice in self._positions and gain and gain > 1]
        return sorted(faster, key=lambda choice: -mean[self._positions[choice]])

    def _seen(self, gains: Mapping[KernelConfig, float | None]) -> dict[int, float]:
        known = {choice: gain for choice, gain in {**gains, (): 1.0}.items() if choice in self._positions}
        best = max(math.log(gain) for gain in known.values() if gain)
        return {self._positions[choice]: max(math.log(gain or 1e-9), best + _WORST) for choice, gain in known.items()}

    def _belief(self, seen: Mapping[int, float]) -> tuple[Array, Array]:
        tried = [*seen]
        steps = np.abs(self._places[:, None] - self._places[None, tried])
        # All share one error besides, which is the cost model's about the default.
        shared = _SPREAD**2 * (1 + np.exp(-np.sqrt(steps).sum(2) / _REACH))
        weights = np.linalg.solve(shared[tried] + _NOISE**2 * np.eye(len(tried)), shared.T).T
        mean = self._prior + weights @ (np.array([*seen.values()]) - self._prior[tried])
        return mean, np.sqrt(np.maximum(2 * _SPREAD**2 - (weights * shared).sum(1), 1e-12))


def _expected_excess(mean: Array, deviation: Array) -> Array:
    """Of normal variables over zero."""
    z = mean / deviation
    below = 0.5 + 0.5 * np.vectorize(math.erf)(z / math.sqrt(2))
    excess: Array = mean * below + deviation * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    return excess
