"""Compares one output with its expected value."""

from __future__ import annotations

import numpy as np

from runner.core.interface.arrays import Array
from runner.core.interface.dtypes import is_float
from runner.runtime.verify.results import Check

# A 16-bit output cannot be closer than its own rounding. Only `RoundingBounds` can justify a wider tolerance.
_DEFAULT_RTOL = {
    "float64": 1e-9,
    "float32": 1e-4,
    "complex64": 1e-4,
    "float16": 2.0**-10,
    "bfloat16": 2.0**-7,
    "int16": 2.0**-10,
    "int8": 2.0**-7,
    "int4": 2.0**-7,
    "float8": 2.0**-7,
}
# The worst element may be off by this many times rtol, relative to the output's largest.
_WORST_ELEMENT = 4
# Values this large, such as masked attention scores, are compared one by one, because they would dominate a norm.
_HUGE = 1e30
# This many elements are compared at a time, so that the float64 copies stay small.
_BLOCK = 2**16


def default_rtol(dtype: str) -> float:
    return _DEFAULT_RTOL[dtype]


def compare(name: str, actual: Array, expected: Array, rtol: float | None = None, atol: float | None = None) -> Check:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        got, wanted = (f"{array.dtype.name}{list(array.shape)}" for array in (actual, expected))
        return Check(name, problem=f"it is {got}, and should be {wanted}")
    if not is_float(expected.dtype.name):
        return Check(name, problem=_first_difference(actual != expected, actual, expected))

    rtol = default_rtol(expected.dtype.name) if rtol is None else rtol
    agrees, squares, worst, worst_at, largest = np.empty(expected.size, bool), np.zeros(2), 0.0, 0, 0.0
    ours, theirs = actual.reshape(-1), expected.reshape(-1)
    for start in range(0, expected.size, _BLOCK):
        block = slice(start, start + _BLOCK)
        agrees[block], errors, magnitudes = _errors(ours[block], theirs[block], rtol)
        squares += np.square(errors).sum(), np.square(magnitudes).sum()
        largest = max(largest, float(magnitudes.max()))
        if errors.max() > worst:
            worst, worst_at = float(errors.max()), start + int(errors.argmax())
    if problem := _first_difference(~agrees, actual, expected):
        return Check(name, problem=problem, rtol=rtol, atol=atol)
    # If every expected value is zero, the absolute error serves as the relative one.
    relative = float(np.sqrt(squares[0] / (squares[1] or 1)))
    atol = _WORST_ELEMENT * rtol * (largest or 1) if atol is None else atol
    if relative > rtol or worst > atol:
        problem = (
            f"the relative error is {relative:.2g} (at most {rtol:.2g} is allowed) and the worst is {worst:.2g} "
            f"(at most {atol:.2g}): {_element(worst_at, actual, expected)}"
        )
    return Check(name, problem=problem, relative_error=relative, worst_error=worst, rtol=rtol, atol=atol)


def kl_divergence(expected: Array, actual: Array) -> float:
    """Returns the mean KL divergence between two sets of logits. Rows of zeros are padding, and do not count."""

    def log_softmax(logits: Array) -> Array:
        shifted = logits.astype(np.float64) - logits.max()
        result: Array = shifted - np.log(np.exp(shifted).sum())
        return result

    rows = zip(expected.reshape(-1, expected.shape[-1]), actual.reshape(-1, actual.shape[-1]), strict=True)
    pairs = ((log_softmax(p[p > -np.inf]), log_softmax(q[p > -np.inf])) for p, q in rows if p.any())
    return max(0.0, float(np.mean([np.sum(np.exp(p) * (p - q)) for p, q in pairs])))


def _errors(actual: Array, expected: Array, rtol: float) -> tuple[Array, Array, Array]:
    """Returns where both are of one kind (ordinary, NaN, infinite or huge), the errors, and `abs(expected)`."""
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    ours, theirs = actual.astype(wide), expected.astype(wide)
    with np.errstate(invalid="ignore", over="ignore"):
        agrees, special = np.isfinite(ours), ~(np.abs(theirs) < _HUGE)
        agrees[special] = np.isclose(ours[special], theirs[special], rtol=rtol, atol=0, equal_nan=True)
        # The CPU's kernels flush denormal numbers to zero.
        is_flushed = (ours == 0) & (np.abs(theirs) < np.finfo("d" if expected.dtype == np.float64 else "f").tiny)
        is_ignored = special | ~agrees | is_flushed
        ours[is_ignored] = theirs[is_ignored] = 0
        return agrees, np.minimum(np.abs(ours - theirs), 1e150), np.abs(theirs)


def _first_difference(differs: Array, actual: Array, expected: Array) -> str | None:
    if not differs.any():
        return None
    first = _element(int(differs.argmax()), actual, expected)
    return f"{np.count_nonzero(differs)} of {differs.size} elements differ: {first}"


def _element(position: int, actual: Array, expected: Array) -> str:
    index = tuple(map(int, np.unravel_index(position, actual.shape)))
    return f"{list(index)} is {actual[index]!s}, and should be {expected[index]!s}"
