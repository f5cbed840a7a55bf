"""Reads and writes users' tensor files: .npy, .npz and .safetensors. Nothing is unpickled."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from runner.core.interface import tensorfile
from runner.core.interface.arrays import Array
from runner.core.interface.dtypes import is_float, numpy_dtype
from runner.core.interface.signature import Signature
from runner.errors import UsageError, warn
from tank import leftovers
from tank.errors import writing_to
from tank.files import replacing

SUFFIXES = (".npy", ".npz", ".safetensors")

_MALFORMED = (ValueError, EOFError, LookupError, TypeError, AttributeError, MemoryError, zipfile.BadZipFile, zlib.error)


def read(path: Path) -> tuple[list[Array], dict[str, Array]]:
    """Returns a file's unnamed tensors (a .npy's, or a .npz's arr_0, arr_1 and so on), and its named ones."""
    check_suffix(path)
    try:
        if path.suffix.lower() == ".safetensors":
            named = tensorfile.load(path)
        elif isinstance(content := np.load(path, allow_pickle=False), np.ndarray):
            named = {"arr_0": content}
        else:
            with content:
                named = dict(content)
    except OSError as error:
        raise UsageError(f"Cannot read the inputs from {path}: {error.strerror or error}.") from error
    except _MALFORMED as error:
        cause = "it is not that kind of file, or holds pickled objects" if "pickle" in str(error) else error
        raise UsageError(
            f"Cannot read {path} as {path.suffix}: {cause}.\nSave plain numeric arrays, as np.savez does."
        ) from error
    for name, array in named.items():
        if not isinstance(array, np.ndarray) or not (array.dtype.kind in "biufc" or array.dtype.name == "bfloat16"):
            raise UsageError(f"`{name}` in {path} is not an array of numbers.\nSave only the model's inputs there.")
        named[name] = array.astype(array.dtype.newbyteorder("=") if array.dtype.kind != "V" else array.dtype, order="C")
    if not named:
        raise UsageError(f"{path} holds no tensors.")
    unnamed: list[Array] = []
    while f"arr_{len(unnamed)}" in named:
        unnamed.append(named.pop(f"arr_{len(unnamed)}"))
    return unnamed, named


def read_for(signature: Signature, path: Path) -> list[Array]:
    """Returns a file's tensors as a compiled model's inputs, matched by name or else by order."""
    unnamed, named = read(path)
    names = [spec.name for spec in signature.inputs]
    given = dict(zip(names, unnamed, strict=False)) | named
    if len(given) < len(unnamed) + len(named) or not set(names) - set(signature.fills) <= given.keys() <= set(names):
        found = [*(f"arr_{n}" for n in range(len(unnamed))), *named]
        raise UsageError(
            f"{path} holds {', '.join(found)}, and the model takes {', '.join(names)}.\nSave them under those names."
        )
    return signature.filled(
        [conform(given[spec.name], spec.dtype, spec.name) if spec.name in given else None for spec in signature.inputs]
    )


def conform(array: Array, dtype: str, name: str) -> Array:
    """Casts a file's array to the model's dtype. Rounding gives a warning, and any other change is an error."""
    if array.dtype.name == dtype:
        return array
    with np.errstate(all="ignore"):
        converted = (array.real if "complex" not in dtype else array).astype(numpy_dtype(dtype))
        changed = (converted.astype(array.dtype) != array) & (array == array)
        changed |= (converted < 0) != (array < 0)
    if not changed.any() and (is_float(dtype) or np.isfinite(array).all()):
        return converted
    if not is_float(dtype) or array.dtype.kind == "c" or (np.isfinite(converted) != np.isfinite(array)).any():
        raise UsageError(
            f"`{name}` is {array.dtype.name}, with values that the model's {dtype} cannot hold.\nSave it as {dtype}."
        )
    warn(f"`{name}` is {array.dtype.name}, and was rounded to the model's {dtype}.")
    return converted


def write(path: Path, arrays: Mapping[str, Array]) -> None:
    check_suffix(path)
    suffix = path.suffix.lower()
    if suffix == ".npy" and len(arrays) != 1:
        raise UsageError(
            f"A .npy file holds one array, and the model gives {len(arrays)}.\nSave to a .npz or .safetensors file."
        )
    leftovers.clear(path.parent)
    with writing_to(path, "choose another file"), replacing(path) as temporary:
        if suffix == ".safetensors":
            tensorfile.save(temporary, arrays, padded=False)
        else:
            _write_numpy(temporary, arrays, is_archive=suffix == ".npz")


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise UsageError(f"{path} must end in .npy, .npz or .safetensors.")


def _write_numpy(path: Path, arrays: Mapping[str, Array], *, is_archive: bool) -> None:
    """Writes a .npy or .npz file. They have no bfloat16, so that is widened to float32, which loses nothing."""
    arrays = {name: array.astype(np.float32) if array.dtype.kind == "V" else array for name, array in arrays.items()}
    if not is_archive:
        with path.open("wb") as file:
            np.save(file, next(iter(arrays.values())))
        return
    with zipfile.ZipFile(path, "w") as archive:  # np.savez would take an output called `file` for its own argument.
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
