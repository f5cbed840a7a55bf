"""Holds the user's samples as calls of the model, and divides them between the search and its final check."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from runner.builder import keys
from runner.core.interface import userfiles
from runner.core.interface.arrays import Array, to_numpy
from runner.core.interface.signature import Signature
from runner.errors import UsageError, warn
from runner.frontend.arguments import Arguments
from runner.frontend.batches import batch_size_of, batched
from runner.frontend.mlir_program import MlirProgram
from runner.frontend.program import Program
from runner.runtime.verify.cases import random_case

FEWEST_SAMPLES, FEWEST_CALLS = 16, 4

# The search has no use for more samples than this, so all the others make the final check's margin smaller.
_MOST_SEARCHED = 96
_MOST_SETTINGS = 16


@dataclass(frozen=True, eq=False)
class SampleCall:
    """Holds the inputs of one call. Each row of its batch is one sample."""

    inputs: list[Array]
    samples: int
    """Only this many rows count. Any others repeat them, to fill the last batch of a file."""

    @functools.cached_property
    def digest(self) -> str:
        return keys.digest_of_arrays(map(np.ascontiguousarray, self.inputs))


@dataclass(frozen=True)
class Split:
    fitted: Sequence[SampleCall]
    """Ranges and corrections are fitted to these calls."""
    scored: Sequence[SampleCall]
    """The search measures its candidates on these."""
    held_out: Sequence[SampleCall]
    """Only the final check sees these."""


def count(calls: Iterable[SampleCall]) -> int:
    return sum(call.samples for call in calls)


def digest_of(calls: Iterable[SampleCall]) -> str:
    return hashlib.sha256("".join(sorted(call.digest for call in calls)).encode()).hexdigest()


def as_arguments(item: Any) -> Arguments:
    """Takes a sample from Python, which is a dict of keywords, a tuple of arguments, or the only argument."""
    return Arguments((), dict(item)) if isinstance(item, Mapping) else Arguments.of(item, None, None)


def of_calls(signature: Signature, example: Sequence[Array], calls: Iterable[Arguments]) -> list[SampleCall]:
    """Flattens calls that are given in Python. A model with state gets the example's state in each."""
    state, result = example[len(signature.own_inputs) :], []
    for number, call in enumerate(calls):
        try:
            arrays = [*map(to_numpy, signature.tensors(call.args, call.kwargs)), *state]
            result.append(SampleCall(_checked(signature, arrays), batch_size_of(arrays)))
        except UsageError as error:
            raise UsageError(f"Sample {number} does not fit the others. {error}") from error
    return result


def fixed_axes_that_vary(signature: Signature, calls: Iterable[Arguments]) -> frozenset[tuple[str, int]]:
    """Returns the axes that a trace has fixed and the calls do not, such as an image's sides."""
    axes = set[tuple[str, int]]()
    for call in calls:
        with contextlib.suppress(UsageError):  # `of_calls` reports it.
            for spec, x in zip(signature.own_inputs, signature.tensors(call.args, call.kwargs), strict=True):
                sizes = enumerate(zip(spec.shape, x.shape, strict=False))
                axes |= {(spec.name, axis) for axis, (own, size) in sizes if isinstance(own, int) and own != size}
    return frozenset(axes)


def of_file(signature: Signature, example: Sequence[Array], path: Path, seed: int) -> list[SampleCall]:
    """Shuffles the distinct rows of a file, and joins them into batches of the example's size."""
    arrays = userfiles.read_for(replace(signature, inputs=signature.own_inputs), path)
    state, total, size = example[len(arrays) :], batch_size_of(arrays), batch_size_of(example)

    def take(rows: Any) -> list[Array]:
        return [array[rows] if array.shape[:1] == (total,) else array for array in arrays]

    distinct = [*{SampleCall(take([row]), 1).digest: row for row in range(total)}.values()]
    order = np.random.default_rng(seed).permutation(distinct)
    parts = (order[start : start + size] for start in range(0, len(order), size))
    return [SampleCall(_checked(signature, [*batched(take(rows), size), *state]), len(rows)) for rows in parts]


def split(calls: Sequence[SampleCall], seed: int) -> Split:
    """Keeps at least half of the calls out of the search. A call that occurs twice counts once."""
    distinct = sorted({call.digest: call for call in calls}.values(), key=lambda call: call.digest)
    if count(distinct) < FEWEST_SAMPLES or len(distinct) < FEWEST_CALLS:
        raise UsageError(
            f"There are {count(distinct)} distinct samples and {len(distinct)} distinct calls. An error limit needs "
            f"at least {FEWEST_SAMPLES} and {FEWEST_CALLS}.\nGive more samples: 128 is a good number."
        )
    shuffled = [distinct[n] for n in np.random.default_rng(seed).permutation(len(distinct))]
    searched = 2
    while searched < len(shuffled) // 2 and count(shuffled[:searched]) < _MOST_SEARCHED:
        searched += 1
    fitted = max(1, searched // 2 if count(shuffled[:searched]) < _MOST_SEARCHED // 2 else searched // 3)
    return Split(shuffled[:fitted], shuffled[fitted:searched], shuffled[searched:])


def needed_to_hold_out(held_out: int) -> int:
    """Returns how many samples it takes for `split` to hold this many out."""
    return held_out + min(held_out, _MOST_SEARCHED)


def made_up_example(program: Program | MlirProgram, seed: int) -> list[Array]:
    """Returns random inputs in the ranges of the example, which is a sample and so must not be stored in a build."""
    signature, generator = program.signature, np.random.default_rng([seed, 5])
    own = program.example[: len(signature.own_inputs)]

    def scrambled(name: str, array: Array) -> Array:
        if "mask" in name.lower() and np.isin(array, (0, 1)).all():
            return np.full_like(array, array.flat[0]) if array.size else array
        if array.dtype.kind not in "biu" or (array.ndim < 2 and array.size <= _MOST_SETTINGS) or not array.size:
            return array
        return np.asarray(generator.integers(int(array.min()), int(array.max()) + 1, array.shape)).astype(array.dtype)

    arrays = [x if spec.fixed else scrambled(spec.name, x) for spec, x in zip(signature.own_inputs, own, strict=True)]
    arrays = [*random_case(signature.own_inputs, arrays, seed + 1), *program.example[len(own) :]]
    try:
        if isinstance(program, Program):
            program.run_original(arrays)
    except UsageError:
        warn("The model rejects made-up inputs, so its builds keep the first batch of samples as their example.")
        return program.example
    return arrays


def _checked(signature: Signature, arrays: list[Array]) -> list[Array]:
    signature.dimensions_of([array.shape for array in arrays])
    for spec, array in zip(signature.inputs, arrays, strict=True):
        if array.dtype.name != spec.dtype:
            raise UsageError(f"`{spec.name}` is {array.dtype.name}, and the model takes {spec.dtype}.\nConvert it.")
    return arrays
