"""Lists the dtypes that a model's inputs and outputs may have, under the names that torch and NumPy use."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class Dtype:
    size: int
    iree: str
    safetensors: str


DTYPES = {
    "float32": Dtype(4, "FLOAT_32", "F32"),
    "float64": Dtype(8, "FLOAT_64", "F64"),
    "float16": Dtype(2, "FLOAT_16", "F16"),
    "bfloat16": Dtype(2, "BFLOAT_16", "BF16"),
    "int64": Dtype(8, "INT_64", "I64"),
    "int32": Dtype(4, "INT_32", "I32"),
    "int16": Dtype(2, "INT_16", "I16"),
    "int8": Dtype(1, "INT_8", "I8"),
    "uint64": Dtype(8, "INT_64", "U64"),
    "uint32": Dtype(4, "INT_32", "U32"),
    "uint16": Dtype(2, "INT_16", "U16"),
    "uint8": Dtype(1, "INT_8", "U8"),
    "bool": Dtype(1, "BOOL_8", "BOOL"),
    "complex64": Dtype(8, "COMPLEX_64", "C64"),
}
NAMES = tuple(DTYPES)


def is_float(name: str) -> bool:
    return "float" in name or "complex" in name


def name_of(dtype: object) -> str:
    """Returns the name of a torch or NumPy dtype."""
    return getattr(dtype, "name", None) or str(dtype).removeprefix("torch.")


def numpy_dtype(name: str) -> np.dtype[Any]:
    import numpy as np

    if name == "bfloat16":
        import ml_dtypes  # This import takes most of a second, so it waits until bfloat16 is needed.

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return np.dtype(name)
