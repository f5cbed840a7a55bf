"""A second set of inputs, unlike the example but as valid.

An example can hide a fault: all ones, an unpadded mask, or a value that was traced into the graph.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from runner.interface.arrays import Array
from runner.interface.signature import TensorSpec


def second_draw(specs: Sequence[TensorSpec], example: Sequence[Array], seed: int) -> list[Array]:
    generator = np.random.default_rng([seed, 2])
    return [_redraw(spec, array, generator).astype(array.dtype) for spec, array in zip(specs, example, strict=True)]


def _redraw(spec: TensorSpec, array: Array, generator: np.random.Generator) -> Array:
    if not array.size or spec.fixed:
        return array
    if spec.indexes:
        top = min(spec.indexes.stop, np.iinfo(array.dtype).max)
        return np.asarray(generator.integers(max(spec.indexes.start, 0), top, array.shape))
    if array.dtype.kind == "c":
        return np.asarray(array * generator.uniform(0.5, 1.5, array.shape))
    values = array.astype(np.float64)
    if "mask" in spec.name.lower() or spec.dtype == "bool":
        return _padded(array) if "mask" in spec.name.lower() and np.isin(values, (0, 1)).all() else array
    if "float" not in spec.dtype or not (np.abs(values) < 1e30).all():
        return array
    low, high = values.min(), values.max()
    if low == high:
        return np.asarray(low * generator.uniform(0.5, 1.0, array.shape) if low else generator.random(array.shape))
    # Staying within the example's range keeps a logarithm's argument positive and a probability below one.
    return np.asarray(generator.normal(values.mean(), values.std(), array.shape).clip(low, high))


def _padded(mask: Array) -> Array:
    """Gives the last quarter of the positions the opposite of the first's value, which no model pads."""
    if mask.ndim == 0 or mask.shape[-1] < 2:
        return mask
    padded = mask.copy()
    padded[..., -max(1, mask.shape[-1] // 4) :] = not mask.flat[0]
    return padded
