"""Limits the size of generated inputs, and cuts or repeats inputs to a batch size."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from runner.core.interface import userfiles
from runner.core.interface.arrays import Array
from runner.core.interface.signature import Signature
from runner.core.options.table import Options
from runner.errors import UsageError
from runner.runtime.verify.cases import resized

MAX_GENERATED_ELEMENTS = 2**28


def check_size(shapes: Iterable[Sequence[int]], flag: str) -> None:
    if (elements := sum(map(math.prod, shapes))) > MAX_GENERATED_ELEMENTS:
        raise UsageError(
            f"The inputs would have {elements:,} elements, and at most {MAX_GENERATED_ELEMENTS:,} are generated.\n"
            f"Check {flag}, or bring the data with --inputs."
        )


def batch_size_of(arrays: Iterable[Array]) -> int:
    return next((len(array) for array in arrays if array.ndim), 1)


def batched(arrays: Sequence[Array], size: int | None) -> list[Array]:
    """Cuts or repeats the arrays to `size` rows. Those whose first axis is not the batch are left as they are."""
    if size in (None, own := batch_size_of(arrays)):
        return list(arrays)
    if not any(array.ndim for array in arrays):
        raise UsageError("The model has no input with a first axis.\nLeave out --batch-size.")
    shapes = [(size, *array.shape[1:]) if array.shape[:1] == (own,) else array.shape for array in arrays]
    check_size(shapes, "--batch-size")
    return list(map(resized, arrays, shapes))


def for_calibration(signature: Signature, example: Sequence[Array], options: Options) -> Iterator[list[Array]]:
    """Yields all of --inputs in batches of the example's size, or else the example alone."""
    if not (options.inputs and options.batch_size):
        yield list(example)
        return
    arrays, size = userfiles.read_for(signature, Path(options.inputs)), batch_size_of(example)
    if not (rows := batch_size_of(arrays)):
        raise UsageError(f"{options.inputs} has no rows to calibrate with.")
    for start in range(0, rows, size):
        yield batched([x[start : start + size] if x.shape[:1] == (rows,) else x for x in arrays], size)
