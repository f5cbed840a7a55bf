"""A second set of inputs, unlike the example but as valid.

An example can hide a fault: all ones, an unpadded mask, or a value that was traced into the graph.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from runner.interface.arrays import Array
from runner.interface.signature import TensorSpec
from runner.interface.sizes import Sizes

# How far from the size that it aims at a dimension may go, and how many combinations are looked at.
_SEARCH = 64
_TRIES = 20_000


def second_draw(specs: Sequence[TensorSpec], example: Sequence[Array], seed: int) -> list[Array]:
    generator = np.random.default_rng([seed, 2])
    return [_redraw(spec, array, generator).astype(array.dtype) for spec, array in zip(specs, example, strict=True)]


def resized(array: Array, shape: Sequence[int]) -> Array:
    """The array cut or repeated along each axis, so that it keeps the kind of values that it had."""
    if not array.size:
        return np.zeros(shape, array.dtype)
    for axis, size in enumerate(shape):
        if size != array.shape[axis]:
            array = array.take(range(size), axis, mode="wrap")
    return array


def other_sizes(sizes: Sizes, example: Mapping[str, int], *, larger: bool) -> Iterator[dict[str, int]]:
    """Allowed values for the dimensions, all above 1 and unlike the example's. Unequal ones come first.

    Sizes of 1, or equal ones, hide a swap of axes.
    """
    choices = []
    for n, dimension in enumerate(sizes.dimensions):
        own = example[dimension.name]
        aim = own + max(own // 4, 3) + 2 * n if larger else max(2 + n, own * 2 // 3)
        near = [*range(max(2, aim - _SEARCH), aim + _SEARCH), *range(dimension.low, dimension.low + 2), own * 2, own]
        allowed = {size for size in near if dimension.allows(size) and (size > 1 or size == own)}
        choices.append(sorted(allowed, key=lambda size: (size == own, abs(size - aim), size)))
    ranks = itertools.product(*(range(min(len(own), int(_TRIES ** (1 / len(choices))) + 1)) for own in choices))
    picks = [[own[rank] for own, rank in zip(choices, ranking, strict=True)] for ranking in sorted(ranks, key=sum)]
    for pick in sorted(picks, key=lambda pick: len(set(pick)) < len(pick)):
        values = {**example, **{dimension.name: size for dimension, size in zip(sizes.dimensions, pick, strict=True)}}
        if sizes.allow(values):
            yield values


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
    # Clipping to it would make ties, which a sort may put in any order.
    drawn: Array = np.asarray(generator.normal(values.mean(), values.std(), array.shape))
    return np.asarray(np.where((low <= drawn) & (drawn <= high), drawn, generator.uniform(low, high, array.shape)))


def _padded(mask: Array) -> Array:
    """Gives the last quarter of the positions the opposite of the first's value, which no model pads."""
    if mask.ndim == 0 or mask.shape[-1] < 2:
        return mask
    padded = mask.copy()
    padded[..., -max(1, mask.shape[-1] // 4) :] = not mask.flat[0]
    return padded
