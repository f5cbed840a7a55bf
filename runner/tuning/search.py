"""Chooses which config of a tuning task to try next, by Bayesian optimization.

A Gaussian process models the logarithm of the speed-up. Its prior mean is the kernel generator's cost model, and it
correlates configs whose knobs have nearby settings. The config with the greatest expected improvement is tried next.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from runner.core.interface.arrays import Array
from runner.core.schedules import KernelConfig, Knobs

_PRIOR_STD, _NOISE_STD = 0.08, 0.025
_LENGTH_SCALE = 2.5
"""At this distance between two configs, the correlation of the cost model's errors for them has fallen to 1/e."""
_MAX_LOSS = math.log(0.75)
"""A config that fails or is further behind the best counts as this far behind, or it would drown small gains."""


class Search:
    def __init__(self, knobs: Knobs) -> None:
        self.knobs, self.configs = knobs, knobs.configs()
        settings = [knobs.settings(config) for config in self.configs]
        self._indices = {config: index for index, config in enumerate(self.configs)}
        self._points = np.array([[axis.index(item[name]) for name, axis in knobs.offered.items()] for item in settings])
        self._prior = np.log(knobs.cost(knobs.default) / np.array([knobs.cost(item) for item in settings]))

    def proposals(self, gains: Mapping[KernelConfig, float | None], count: int) -> list[tuple[KernelConfig, float]]:
        """Returns untried configs, each with the fraction of the task's time that trying it is expected to save."""
        observed, proposed = self._observations(gains), list[tuple[KernelConfig, float]]()
        while len(proposed) < count and len(observed) < len(self.configs):
            mean, std = self._posterior(observed)
            improvements = _expected_improvement(mean - mean[[*observed]].max(), std)
            improvements[[*observed]] = -1
            best = int(improvements.argmax())
            proposed.append((self.configs[best], float(improvements[best])))
            observed[best] = mean[best]  # Assume that it does as predicted, so that the next proposal is unlike it.
        return proposed

    def ranking(self, gains: Mapping[KernelConfig, float | None]) -> list[KernelConfig]:
        """Returns the configs that beat the default, best first by posterior mean, which discounts lucky timings."""
        mean, _ = self._posterior(self._observations(gains))
        faster = [config for config, gain in gains.items() if config in self._indices and gain and gain > 1]
        return sorted(faster, key=lambda config: -mean[self._indices[config]])

    def _observations(self, gains: Mapping[KernelConfig, float | None]) -> dict[int, float]:
        known = {config: gain for config, gain in {**gains, (): 1.0}.items() if config in self._indices}
        floor = max(math.log(gain) for gain in known.values() if gain) + _MAX_LOSS
        return {self._indices[config]: max(math.log(gain or 1e-9), floor) for config, gain in known.items()}

    def _posterior(self, observed: Mapping[int, float]) -> tuple[Array, Array]:
        tried = [*observed]
        distances = np.sqrt(np.abs(self._points[:, None] - self._points[None, tried])).sum(2)
        # The constant term is the cost model's error for the default, which all speed-ups share.
        covariance = _PRIOR_STD**2 * (1 + np.exp(-distances / _LENGTH_SCALE))
        weights = np.linalg.solve(covariance[tried] + _NOISE_STD**2 * np.eye(len(tried)), covariance.T).T
        mean = self._prior + weights @ (np.array([*observed.values()]) - self._prior[tried])
        return mean, np.sqrt(np.maximum(2 * _PRIOR_STD**2 - (weights * covariance).sum(1), 1e-12))


def _expected_improvement(mean: Array, std: Array) -> Array:
    """Returns the expectation of max(x, 0) for normally distributed x."""
    z = mean / std
    cdf = 0.5 + 0.5 * np.vectorize(math.erf)(z / math.sqrt(2))
    improvement: Array = mean * cdf + std * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    return improvement
