"""Imports the folders of AMD SHARK's tank as named entries."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import time
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tank import names
from tank.errors import ABSENT, TankError, UnreadableError
from tank.files import hash_file, is_absent
from tank.manifest import Key, Manifest, Origin, Provenance
from tank.store import Store

DEFAULT_FOLDER = Path("~/.local/amdshark_tank")


def entries_in(folder: Path) -> list[Path]:
    """Returns the model folders among this folder and those directly in it."""
    try:
        inside = sorted(folder.iterdir())
    except ABSENT:
        raise TankError(f"There is no folder {folder}.\nName a SHARK tank, or one model's folder in it.") from None
    except OSError as error:
        raise UnreadableError.of(folder, error) from error
    found = [path for path in (folder, *inside) if _may_hold_mlir(path)]
    if not found:
        raise TankError(f"{folder} holds no SHARK model: none of its folders has a .mlir file.")
    return found


def _may_hold_mlir(folder: Path) -> bool:
    """Returns whether a folder has a .mlir file. One that cannot be listed counts, so that importing it says why."""
    try:
        return any(name.endswith(".mlir") for name in os.listdir(folder))
    except OSError as error:
        return not isinstance(error, ABSENT)


def take_in(store: Store, folder: Path) -> Iterator[Manifest]:
    """Stores the folder's static and dynamic programs under its name, which is NAME_FRONTEND[_BSn]."""
    name = folder.resolve().name
    if not names.PATTERN.fullmatch(name):
        raise TankError(f"{folder} is not named as SHARK named its folders.\nUse letters, digits and . _ + - only.")
    stem, _, frontend = re.sub(r"_BS\d+$", "", name).rpartition("_")
    files = {False: folder / f"{stem}_{frontend}.mlir", True: folder / f"{stem}_dynamic_{frontend}.mlir"}
    if not (programs := {dynamic: path for dynamic, path in files.items() if not is_absent(path)}):
        raise TankError(f"{folder} has no {files[False].name}.")
    for path in programs.values():
        try:
            path.open("rb").close()
        except OSError as error:
            raise UnreadableError.of(path, error) from error
    expected, function = (_text(folder / file) for file in ("hash.npy", "function_name.npy"))
    inputs, goldens = (arrays_in(folder / file) for file in ("inputs.npz", "golden_out.npz"))

    with store.staging() as staging, store.writing(), store.adding():
        copies = {dynamic: Path(shutil.copyfile(path, staging / path.name)) for dynamic, path in programs.items()}
        # A folder has one hash, which is that of one of its programs.
        if expected not in (found := [_blake2b(copy) for copy in copies.values()]):
            raise TankError(
                f"{next(iter(programs.values()))} is damaged: its BLAKE2b is {found[0]}, and hash.npy says "
                f"{expected[:128]}.\nDownload it again."
            )
        for dynamic, copy in copies.items():
            np.savez(staging / names.INPUTS, *inputs)
            np.savez(staging / names.GOLDENS, *goldens)
            paths = {names.PROGRAM: copy, **{file: staging / file for file in (names.INPUTS, names.GOLDENS)}}
            blobs = {file: hash_file(path) for file, path in paths.items()}
            for file, path in paths.items():
                store.receive(path, blobs[file])
            key = Key("portable", {"function": function, **{file: blob.sha256 for file, blob in blobs.items()}})
            history = Provenance(name, time.time()), Origin("a SHARK tank", is_derived=True)
            store.record(Manifest(key, {}, blobs, {"function": function}, (), *history))
            yield store.record(Manifest(names.key_of(name, dynamic=dynamic), {}, {}, {}, (key,), *history)).manifest


def arrays_in(path: Path) -> tuple[np.ndarray[Any, Any], ...]:
    """Returns the arrays of an .npz file, in the order in which they were saved."""
    return tuple(_load(path, lambda archive: [archive[name] for name in archive.files]))


def _text(path: Path) -> str:
    value = _load(path, lambda array: array.item())
    return value.decode("ascii", "replace") if isinstance(value, bytes) else str(value)


def _load(path: Path, read: Any) -> Any:
    try:
        with path.open("rb") as file:
            return read(np.load(file, allow_pickle=False))
    except (OSError, ValueError, EOFError, AttributeError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it holds pickled objects, or is of another kind" if "pickle" in str(error) else error
        raise TankError(f"Cannot read {path}: {getattr(error, 'strerror', None) or cause}.") from error


def _blake2b(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "blake2b").hexdigest()
