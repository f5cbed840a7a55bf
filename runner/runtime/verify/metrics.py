"""Measures how far a build's outputs are from the original's on a user's samples, and bounds that for unseen ones."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from runner.core.interface.arrays import Array
from runner.core.interface.dtypes import is_float

CONFIDENCE = 0.95

Distances = list[tuple[float, int]]
"""Each sample has its distance from the original, and the number of positions that this is the mean of."""


@dataclass(frozen=True)
class Distance:
    """Says how far a build is from the original on some samples.

    Attributes:
        metric: It is "l2", "cosine", "top1", "kl" or the name of the user's function.
        mean: This is the mean over the samples.
        bound: The mean over all inputs like these is at most this, with 95% confidence. One sample gives no bound.
        samples: This is the number of samples.
    """

    metric: str
    mean: float
    bound: float | None
    samples: int

    @classmethod
    def of(cls, metric: str, distances: Distances, attempts: int = 1) -> Distance:
        """The bound holds for the one build that is chosen among this many `attempts` on the same samples."""
        mean = statistics.fmean(value for value, _ in distances)
        bound = upper_bound(metric, distances, len(distances), attempts) if len(distances) > 1 else None
        return cls(metric, mean, bound, len(distances))

    def __str__(self) -> str:
        bound = "" if self.bound is None else f" (at most {self.bound:.3g})"
        return f"{self.mean:.3g}{bound} by {self.metric} on {self.samples} samples"


def upper_bound(metric: str, distances: Distances, count: int, attempts: int) -> float:
    """Returns the confidence bound on the mean that `count` samples like these give, by Student's t.

    A rare change of class may not occur in the samples at all, so top1 also gets Wilson's bound for a proportion.
    """
    values, z = [value for value, _ in distances], _quantile(attempts)
    mean, freedom = statistics.fmean(values), count - 1
    t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    bound = mean + t * statistics.stdev(values) / math.sqrt(count)
    if metric != "top1":
        return bound
    n = count * statistics.fmean(positions for _, positions in distances)
    return max(
        bound, (mean + z**2 / (2 * n) + z * math.sqrt(mean * (1 - mean) / n + (z / (2 * n)) ** 2)) / (1 + z**2 / n)
    )


def positions_needed(limit: float, attempts: int) -> int:
    """Returns the fewest predictions, all of them unchanged, whose bound for top1 is within the limit."""
    return math.ceil(_quantile(attempts) ** 2 * (1 / limit - 1))


def by_sample(
    metric: str, names: Sequence[str], actual: Sequence[Array], expected: Sequence[Array], rows: int, mask: Array | None
) -> Distances:
    """Returns the distance of each of the `rows` samples of one call, which is that of its worst output.

    top1 and kl look only at the outputs that are called logits, or else at the first. A position that the attention
    mask hides does not count.
    """
    chosen = range(len(names))
    if metric in ("top1", "kl"):
        chosen = [n for n in chosen if "logits" in names[n]] or chosen[:1]  # type: ignore[assignment]

    def of_sample(row: int, n: int) -> tuple[float, int]:
        if actual[n].shape != expected[n].shape:
            return 1.0, 1
        ours, theirs = (_sample_of(array, row, rows, mask) for array in (actual[n], expected[n]))
        if not theirs.size:
            return 0.0, 1
        if not is_float(theirs.dtype.name):
            return float((ours != theirs).mean()), theirs.size
        ours, theirs = (_as_rows(array) for array in (ours, theirs))
        is_same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        if not (is_same | (np.isfinite(ours) & np.isfinite(theirs))).all():
            return 1.0, len(theirs)
        return _METRICS[metric](ours, theirs), len(theirs)

    return [max(of_sample(row, n) for n in chosen) for row in range(rows)]


def without_padding(array: Array, mask: Array | None) -> Array:
    """Returns an output with zeros at the positions that the attention mask hides."""
    if mask is None or array.shape[:2] != mask.shape:
        return array
    return np.where((mask != 0).reshape(*mask.shape, *[1] * (array.ndim - 2)), array, array.dtype.type(0))


def _sample_of(array: Array, row: int, rows: int, mask: Array | None) -> Array:
    """Returns one sample's part of an output. An output without a batch axis belongs to all samples of its call."""
    if mask is not None and array.shape[:2] == mask.shape:
        return np.asarray(array[row][mask[row] != 0])
    return np.asarray(array[row]) if array.ndim and len(array) == rows > 1 else array


def _as_rows(array: Array) -> Array:
    array = np.stack([array.real, array.imag], -1).reshape(*array.shape[:-1], -1) if array.dtype.kind == "c" else array
    return np.atleast_2d(array).reshape(-1, array.shape[-1] if array.ndim else 1).astype(np.float32, copy=False)


def _finite(array: Array) -> Array:
    """Leaves out what both sides have made infinite or huge, such as a masked score."""
    return array if np.abs(array).max() < 1e30 else np.where(np.abs(array) < 1e30, array, 0)


def _l2(ours: Array, theirs: Array) -> float:
    ours, theirs = _finite(ours), _finite(theirs)
    squares = (np.einsum("ij,ij->", x, x, dtype=np.float64) for x in (ours - theirs, theirs))
    return math.sqrt(next(squares) / (next(squares) or 1))


def _cosine(ours: Array, theirs: Array) -> float:
    """Returns one minus the cosine, as half the squared distance of the unit vectors, which keeps its digits."""
    a, b = (x / np.linalg.norm(x, axis=1, keepdims=True).clip(min=1e-30) for x in map(_finite, (ours, theirs)))
    return float(np.square(a - b).sum(1, dtype=np.float64).mean() / 2)


def _top1(ours: Array, theirs: Array) -> float:
    return float((ours.argmax(1) != theirs.argmax(1)).mean())


def _kl(ours: Array, theirs: Array) -> float:
    def log_softmax(logits: Array) -> Array:
        shifted = np.nan_to_num(logits).astype(np.float64) - np.nan_to_num(logits).max(1, keepdims=True)
        result: Array = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
        return result

    q, p = log_softmax(ours), log_softmax(theirs)
    return max(0.0, float((np.exp(p) * (p - q)).sum(1).mean()))


def _quantile(attempts: int) -> float:
    return statistics.NormalDist().inv_cdf(1 - (1 - CONFIDENCE) / attempts)


_METRICS: Mapping[str, Callable[[Array, Array], float]] = {"l2": _l2, "cosine": _cosine, "top1": _top1, "kl": _kl}
NAMES = tuple(_METRICS)
