"""A bundle: one entry as a folder of its own, with its files under their names."""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path

from tank.errors import TankError, writing_to
from tank.files import hash_file, publish, temporary_name, write_atomically
from tank.manifest import Blob, Entry, Manifest

MANIFEST = "manifest.json"


def is_bundle(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def write(entry: Entry, folder: Path) -> None:
    """Writes to a new or empty folder, or over an earlier bundle. No other file is ever replaced."""
    with writing_to(folder, "save the bundle elsewhere"):
        replaced = _files_of_earlier_bundle(folder)
        if in_the_way := [name for name in entry.paths.keys() - replaced if (folder / name).exists()]:
            raise TankError(f"{folder / in_the_way[0]} is in the way.\nMove it, or save the bundle elsewhere.")
        is_new = not folder.exists()
        try:
            copy_files(entry, folder)
            write_atomically(folder / MANIFEST, entry.manifest.encode())
        finally:
            if is_new and folder.is_dir() and not any(folder.iterdir()):
                folder.rmdir()
        for name in replaced - entry.paths.keys():
            (folder / name).unlink(missing_ok=True)


def copy_files(entry: Entry, folder: Path) -> None:
    """None takes its name until all have been copied and checked."""
    folder.mkdir(parents=True, exist_ok=True)
    copies = {name: temporary_name(folder / name) for name in entry.paths}
    try:
        for name, copy in copies.items():
            shutil.copyfile(entry.paths[name], copy)
            _check(copy, entry.manifest.files[name], shown_as=entry.paths[name])
        for name, copy in copies.items():
            publish(copy, folder / name)
    finally:
        for copy in copies.values():
            copy.unlink(missing_ok=True)


def read(folder: Path) -> Entry:
    """Hashes every file."""
    if not is_bundle(folder):
        problem = f"has no {MANIFEST}" if folder.is_dir() else "is not a folder"
        raise TankError(f"{folder} is not a bundle: it {problem}.\nMake one with: tankrun compile MODEL -o FOLDER")
    manifest = Manifest.read(folder / MANIFEST)
    paths = {name: folder.absolute() / name for name in manifest.files}
    for name, path in paths.items():
        _check(path, manifest.files[name], shown_as=path)
    return Entry(manifest, paths)


def _files_of_earlier_bundle(folder: Path) -> set[str]:
    with contextlib.suppress(TankError):
        return set(Manifest.read(folder / MANIFEST).files)
    if folder.exists() and any(folder.iterdir()):
        raise TankError(f"{folder} holds files that are not a bundle's.\nSave to a new or empty folder.")
    return set()


def _check(path: Path, expected: Blob, shown_as: Path) -> None:
    try:
        found = hash_file(path)
    except OSError as error:
        raise TankError(f"Cannot read {shown_as}: {error.strerror}.\nCopy or build the bundle again.") from error
    if found != expected:
        raise TankError(
            f"{shown_as} is damaged: its SHA-256 is {found.sha256}, and the manifest says {expected.sha256}.\n"
            "Copy or build the bundle again."
        )
