"""Computes the ops whose results have a size that depends on the data. The host runs them between two stages."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from runner.core.interface.arrays import Array, allocate
from runner.errors import AssumptionError, UsageError


def of_size(size: int) -> Array:
    """Returns an array whose only purpose is its length, since a compiled function learns sizes only from shapes."""
    return allocate((size,), np.dtype(np.int8), np.empty)


def _size(number: Array) -> list[Array]:
    if (size := int(number.item())) < 0:
        raise AssumptionError(f"With these inputs, the model computes {size} where it was compiled for a size.")
    return [of_size(size)]


def _repeated(counts: Array) -> list[Array]:
    if (counts < 0).any():
        raise UsageError(f"With these inputs, the model repeats an element {counts.min()} times.")
    return [np.repeat(np.arange(len(counts)), counts)]


def _unique(rows: Array, *, is_sorted: bool) -> list[Array]:
    """Returns where each distinct row first occurs, which of them each row is, and how often each occurs."""
    is_flat = rows.shape[1] == 1
    _, first, inverse, counts = np.unique(rows, True, True, True, axis=None if is_flat else 0)
    order = np.arange(len(first)) if is_sorted else np.argsort(first)
    return [first[order], np.argsort(order)[inverse.reshape(-1)], counts[order]]


def _non_max_suppression(boxes: Array, scores: Array, limit: Array, overlap: Array, threshold: Array) -> list[Array]:
    """Returns the image, the class and the index of each box that is kept, as ONNX's NonMaxSuppression does.

    A box is two opposite corners. It is dropped if its intersection over union with a better one exceeds `overlap`.
    """
    low, high = np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:])
    areas, is_candidate, kept = (high - low).prod(-1), scores > threshold.item(), []
    for image, kind in np.argwhere(is_candidate.any(-1)):
        left = np.flatnonzero(is_candidate[image, kind])
        left = left[np.argsort(-scores[image, kind, left], kind="stable")]
        for _ in range(min(len(left), limit.item())):
            best, left = left[0], left[1:]
            kept.append((image, kind, best))
            sides = np.minimum(high[image, left], high[image, best]) - np.maximum(low[image, left], low[image, best])
            shared = sides.clip(min=0).prod(-1)
            with np.errstate(all="ignore"):
                left = left[~(shared / (areas[image, left] + areas[image, best] - shared) > overlap.reshape(()))]
            if not len(left):
                break
    return [np.array(kept, np.int64).reshape(-1, 3)]


SELECTIONS: Mapping[str, Callable[..., Sequence[Array]]] = {
    "size": _size,
    "nonzero": lambda x: [np.argwhere(x)],
    "repeat": _repeated,
    "unique": functools.partial(_unique, is_sorted=True),
    "unique_in_order": functools.partial(_unique, is_sorted=False),
    "non_max_suppression": _non_max_suppression,
}
"""Each function returns a list of arrays. The length of the first is the size that the data decides."""
