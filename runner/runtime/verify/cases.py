"""Generates test cases, which are sets of inputs that differ from the example but are just as valid.

An example can hide a fault, for instance if it is all ones, has an unpadded mask, or has a value that was traced into
the graph. Random inputs hide other faults, because their rounding errors cancel and none of their values is extreme.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from runner.core.interface.arrays import Array
from runner.core.interface.signature import TensorSpec
from runner.runtime.verify.results import LARGE, NEARLY_CONSTANT, SMALL

# Large values overflow a careless exponential, and small ones are lost beside a 1 or a wrong epsilon.
_SCALES = {LARGE: 2.0**8, SMALL: 2.0**-10}
# A nearly constant input is like a scanned page, with one background value and a dark line now and then. Its noise
# keeps the variance above zero, but is too faint to make the rounding errors of a long sum cancel.
_BACKGROUND, _LINE, _LINE_EVERY, _NOISE = 0.7, 0.1, 50, 2.0**-10
_PADDED_QUARTERS = (1, 2, 0, 3)
_MOST_SETTINGS = 4


def random_case(specs: Sequence[TensorSpec], example: Sequence[Array], seed: int) -> list[Array]:
    generator = np.random.default_rng([seed, 2])
    return [_randomized(spec, array, generator).astype(array.dtype) for spec, array in zip(specs, example, strict=True)]


def structured_cases(
    specs: Sequence[TensorSpec], example: Sequence[Array], seed: int, *, keeps_settings: bool = False
) -> Iterator[tuple[str, list[Array]]]:
    """Yields each structured test case that applies, with its name. Masks and other integers are the random case's.

    With `keeps_settings`, so is an input of a few floats. It may set the speed of speech, and with it a tensor's size.
    """
    noise, generator = random_case(specs, example, seed), np.random.default_rng([seed, 3])
    pairs = [
        (replace(spec, fixed=str(array.tolist())) if keeps_settings and array.size <= _MOST_SETTINGS else spec, array)
        for spec, array in zip(specs, noise, strict=True)
    ]
    if any(spec.indexes or _is_free_float(spec, array) for spec, array in pairs):
        yield NEARLY_CONSTANT, [_nearly_constant(spec, array, generator).astype(array.dtype) for spec, array in pairs]
    for name, scale in _SCALES.items() if any(_is_free_float(*pair) for pair in pairs) else ():
        with np.errstate(over="ignore"):
            inputs = [np.asarray(x * scale, x.dtype) if _is_free_float(spec, x) else x for spec, x in pairs]
        yield name, inputs


def resized(array: Array, shape: Sequence[int]) -> Array:
    """Cuts or repeats the array along each axis, so that it keeps the kind of values that it had."""
    if not array.size:
        return np.zeros(shape, array.dtype)
    for axis, size in enumerate(shape):
        if size != array.shape[axis]:
            array = array.take(range(size), axis, mode="wrap")
    return array


def _randomized(spec: TensorSpec, array: Array, generator: np.random.Generator) -> Array:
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
    samples: Array = np.asarray(generator.normal(values.mean(), values.std(), array.shape))
    is_in_range = (low <= samples) & (samples <= high)
    return np.asarray(np.where(is_in_range, samples, generator.uniform(low, high, array.shape)))


def _is_free_float(spec: TensorSpec, array: Array) -> bool:
    """Tells whether an input holds floats that may be changed freely, unlike a mask or a fixed value."""
    is_free = "float" in spec.dtype and not spec.fixed and "mask" not in spec.name.lower()
    return is_free and bool(array.size) and bool((np.abs(array.astype(np.float64)) < 1e30).all())


def _nearly_constant(spec: TensorSpec, array: Array, generator: np.random.Generator) -> Array:
    is_token = spec.indexes and not spec.fixed and array.size
    if not (is_token or _is_free_float(spec, array)):
        return array
    lines = np.arange(array.size).reshape(array.shape) // (array.shape[-1] if array.ndim > 2 else 1)
    is_line = lines % _LINE_EVERY == _LINE_EVERY - 1
    if is_token:
        return np.asarray(np.where(is_line, array, array.flat[0]))
    low, high = float(array.min()), float(array.max())
    levels = np.where(is_line, _LINE, _BACKGROUND) + _NOISE * generator.random(array.shape)
    return np.asarray(low + (high - low) * levels)


def _padded(mask: Array) -> Array:
    """Pads the rows of a mask by a quarter, a half and so on in turn, as in a batch of sentences of mixed length.

    The padding is the opposite of the mask's first value, since no model pads the first position.
    """
    if mask.ndim == 0 or (length := mask.shape[-1]) < 2:
        return mask
    padded = mask.copy()
    for number, row in enumerate(padded if mask.ndim > 1 else [padded]):
        quarters = _PADDED_QUARTERS[number % len(_PADDED_QUARTERS)]
        row[..., length - max(min(1, quarters), length * quarters // 4) :] = not mask.flat[0]
    return padded
