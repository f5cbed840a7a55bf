"""Prepares one function of a program for calls, and makes the checks on its inputs that IREE leaves to its caller."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from runner.core.interface.arrays import aligned, to_numpy
from runner.core.interface.dtypes import name_of, numpy_dtype
from runner.core.interface.signature import Signature, TensorSpec
from runner.errors import AssumptionError, UsageError
from runner.runtime import transfers
from runner.runtime.state import element_type

Shapes: TypeAlias = tuple[tuple[int, ...], ...]

_GUARD_DTYPE = np.dtype(np.int64)


class Function:
    """Works out once what every call needs to know of a signature."""

    def __init__(self, name: str, signature: Signature) -> None:
        self.name, self.signature = name, signature
        self.check_shapes = functools.lru_cache(1024)(signature.dimensions_of)
        self.element_types = [element_type(spec.dtype) for spec in signature.inputs]
        self.result_dtypes = [numpy_dtype(spec.dtype) for spec in signature.returned]
        self.result_dtypes += [_GUARD_DTYPE] * len(signature.guards)
        self.state_inputs = [spec.name for spec in signature.inputs if spec.name in signature.state]
        self.state_results = {n: spec.name for n, spec in enumerate(signature.returned) if spec.name in signature.state}
        self.aliased: dict[tuple[bool, ...], list[int]] = {}
        """For each choice of which inputs are on the GPU, these results share memory and need a copy."""
        self._inputs = [(spec, numpy_dtype(spec.dtype)) for spec in signature.own_inputs]

    def checked(self, arrays: Sequence[Any]) -> list[Any]:
        """Checks the dtypes and values of the inputs that are not state, and returns them as IREE can use them."""
        return [_checked(array, spec, dtype) for array, (spec, dtype) in zip(arrays, self._inputs, strict=True)]


def _checked(array: Any, spec: TensorSpec, dtype: np.dtype[Any]) -> Any:
    is_array = isinstance(array, np.ndarray)
    if not is_array or array.dtype != dtype:
        if name_of(array.dtype) != spec.dtype:
            raise UsageError(
                f"`{spec.name}` is {name_of(array.dtype)}, and the model was compiled for {spec.dtype}.\n"
                "Convert it, or compile the model again with an example of that dtype."
            )
        array = array.astype(dtype) if is_array else array
    if spec.fixed and str(array.tolist()) != spec.fixed:
        raise AssumptionError(
            f"`{spec.name}` was fixed at {spec.fixed} when the model was compiled, and is now {array.tolist()}.\n"
            "Compile the model again with that value."
        )
    if spec.indexes and all(array.shape):
        values = array if is_array else to_numpy(array)
        spec.indexes.check(int(values.min()), int(values.max()), what=f"`{spec.name}`")
    return aligned(array) if is_array else transfers.dense(array)
