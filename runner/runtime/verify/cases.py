"""Further sets of inputs, unlike the example but as valid.

An example can hide a fault: all ones, an unpadded mask, or a value that was traced into the graph. Noise hides others,
because its rounding errors cancel and none of its values is extreme.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from runner.core.interface.arrays import Array
from runner.core.interface.signature import TensorSpec
from runner.runtime.verify.results import LARGE, NEARLY_CONSTANT, SMALL

# Large values overflow a careless exponential, and small ones are lost beside a 1 or a wrong epsilon.
_SCALES = {LARGE: 2.0**8, SMALL: 2.0**-10}
# A nearly constant input is like a scanned page: one level, with a dark line now and then. Its grain keeps a variance
# above zero, and is too fine to make the errors of a long sum cancel.
_PAGE, _LINE, _LINE_EVERY, _GRAIN = 0.7, 0.1, 50, 2.0**-10


def random_case(specs: Sequence[TensorSpec], example: Sequence[Array], seed: int) -> list[Array]:
    generator = np.random.default_rng([seed, 2])
    return [_redraw(spec, array, generator).astype(array.dtype) for spec, array in zip(specs, example, strict=True)]


def structured_cases(
    specs: Sequence[TensorSpec], example: Sequence[Array], seed: int
) -> Iterator[tuple[str, list[Array]]]:
    """Gives each draw that applies to these inputs, with its name. Masks and unknown integers are as in the second."""
    noise, generator = random_case(specs, example, seed), np.random.default_rng([seed, 3])
    pairs = list(zip(specs, noise, strict=True))
    if any(spec.indexes or _is_signal(spec, array) for spec, array in pairs):
        yield NEARLY_CONSTANT, [_nearly_constant(spec, array, generator).astype(array.dtype) for spec, array in pairs]
    for draw, scale in _SCALES.items() if any(_is_signal(*pair) for pair in pairs) else ():
        with np.errstate(over="ignore"):
            inputs = [np.asarray(x * scale, x.dtype) if _is_signal(spec, x) else x for spec, x in pairs]
        yield draw, inputs


def resized(array: Array, shape: Sequence[int]) -> Array:
    """The array cut or repeated along each axis, so that it keeps the kind of values that it had."""
    if not array.size:
        return np.zeros(shape, array.dtype)
    for axis, size in enumerate(shape):
        if size != array.shape[axis]:
            array = array.take(range(size), axis, mode="wrap")
    return array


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


def _is_signal(spec: TensorSpec, array: Array) -> bool:
    """Whether an input holds floats that may be changed freely, unlike a mask or a setting."""
    is_free = "float" in spec.dtype and not spec.fixed and "mask" not in spec.name.lower()
    return is_free and bool(array.size) and bool((np.abs(array.astype(np.float64)) < 1e30).all())


def _nearly_constant(spec: TensorSpec, array: Array, generator: np.random.Generator) -> Array:
    is_token = spec.indexes and not spec.fixed and array.size
    if not (is_token or _is_signal(spec, array)):
        return array
    lines = np.arange(array.size).reshape(array.shape) // (array.shape[-1] if array.ndim > 2 else 1)
    is_line = lines % _LINE_EVERY == _LINE_EVERY - 1
    if is_token:
        return np.asarray(np.where(is_line, array, array.flat[0]))
    low, high = float(array.min()), float(array.max())
    levels = np.where(is_line, _LINE, _PAGE) + _GRAIN * generator.random(array.shape)
    return np.asarray(low + (high - low) * levels)


def _padded(mask: Array) -> Array:
    """Gives the last quarter of the positions the opposite of the first's value, which no model pads."""
    if mask.ndim == 0 or mask.shape[-1] < 2:
        return mask
    padded = mask.copy()
    padded[..., -max(1, mask.shape[-1] // 4) :] = not mask.flat[0]
    return padded
