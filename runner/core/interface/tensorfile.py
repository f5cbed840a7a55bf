"""Reads and writes safetensors files that IREE can use in place.

The safetensors library needs every tensor in memory at once, and aligns to 8 bytes where IREE needs 64. The format
allows no gaps, so padding is stored as tensors of its own, and any reader can open the result.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runner.core.interface.arrays import ALIGNMENT, Array, as_bytes
from runner.core.interface.dtypes import DTYPES, numpy_dtype
from runner.core.interface.signature import TensorSpec

_PADDING = "__padding"
_NAMES = {dtype.safetensors: name for name, dtype in DTYPES.items()}


def write(path: Path, specs: Sequence[TensorSpec], arrays: Iterable[Array], *, padded: bool = True) -> None:
    """Writes one tensor at a time. `arrays` may be lazy, so that they need not all be in memory at once."""
    header: dict[str, Any] = {}
    gaps = [-_nbytes(spec) % ALIGNMENT if padded else 0 for spec in specs]
    end = 0
    for number, (spec, gap) in enumerate(zip(specs, gaps, strict=True)):
        for item in (spec, TensorSpec(f"{_PADDING}{number}", (gap,), "uint8"))[: 2 if gap else 1]:
            start, end = end, end + _nbytes(item)
            header[item.name] = {
                "dtype": DTYPES[item.dtype].safetensors,
                "shape": item.shape,
                "data_offsets": (start, end),
            }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for spec, gap, array in zip(specs, gaps, arrays, strict=True):
            assert (array.shape, array.dtype) == (spec.shape, numpy_dtype(spec.dtype)), spec
            file.write(as_bytes(np.ascontiguousarray(array)).data)
            file.write(bytes(gap))


def save(path: Path, arrays: Mapping[str, Array], *, padded: bool = True) -> None:
    write(path, [TensorSpec.of(name, array) for name, array in arrays.items()], arrays.values(), padded=padded)


def regions(content: Array) -> dict[TensorSpec, Array]:
    """Returns each tensor's bytes as a view of the file's content."""
    data_start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    header, data = json.loads(content[8:data_start].tobytes()), content[data_start:]
    return {
        TensorSpec(name, tuple(item["shape"]), _NAMES[item["dtype"]]): data[slice(*item["data_offsets"])]
        for name, item in header.items()
        if not name.startswith((_PADDING, "__metadata__"))
    }


def load(path: Path) -> dict[str, Array]:
    items = regions(np.fromfile(path, np.uint8)).items()
    return {spec.name: region.view(numpy_dtype(spec.dtype)).reshape(spec.shape_at({})) for spec, region in items}


def _nbytes(spec: TensorSpec) -> int:
    return math.prod(spec.shape_at({})) * DTYPES[spec.dtype].size
