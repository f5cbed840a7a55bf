"""Reads and writes bundles. A bundle is one entry in a folder of its own, with its files under their names."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from tank import leftovers
from tank.errors import NewerFormatError, TankError, UnreadableError, writing_to
from tank.files import hash_file, is_absent, publish, temporary_name, write_atomically
from tank.holds import Hold
from tank.manifest import Blob, Entry, Manifest

MANIFEST = "manifest.json"
# This file lists the others while they are renamed. After a kill, it tells the next save which ones it may replace.
_UNFINISHED = ".unfinished"


def is_bundle(folder: Path) -> bool:
    """Returns whether the folder has a manifest. One without read permission counts, so that reading it says why."""
    return not is_absent(folder / MANIFEST)


def write(entry: Entry, folder: Path) -> None:
    """Writes to a new or empty folder, or over an earlier bundle. No other file is ever replaced."""
    with writing_to(folder, "save the bundle elsewhere"):
        replaced = _files_of_earlier_bundle(folder)
        if in_the_way := [name for name in entry.paths.keys() - replaced if (folder / name).exists()]:
            raise TankError(f"{folder / in_the_way[0]} is in the way.\nMove it, or save the bundle elsewhere.")
        is_new = not folder.exists()
        try:
            with _checked_copies(entry, folder) as copies, Hold(folder, alone=True):
                write_atomically(folder / _UNFINISHED, "\n".join(replaced | copies.keys()).encode())
                for name, copy in copies.items():
                    publish(copy, folder / name)
                write_atomically(folder / MANIFEST, entry.manifest.encode())
        finally:
            if is_new and folder.is_dir() and not any(folder.iterdir()):
                folder.rmdir()
        for name in (*(replaced - entry.paths.keys()), _UNFINISHED):
            (folder / name).unlink(missing_ok=True)


def copy_files(entry: Entry, folder: Path) -> None:
    """Copies an entry's files into a folder. None gets its final name until all have been copied and checked."""
    with _checked_copies(entry, folder) as copies:
        for name, copy in copies.items():
            publish(copy, folder / name)


@contextlib.contextmanager
def _checked_copies(entry: Entry, folder: Path) -> Iterator[dict[str, Path]]:
    """Copies the entry's files into the folder under temporary names, and yields those by the files' own names."""
    folder.mkdir(parents=True, exist_ok=True)
    leftovers.clear(folder)
    copies = {name: temporary_name(folder / name) for name in entry.paths}
    try:
        for name, copy in copies.items():
            shutil.copyfile(entry.paths[name], copy)
            _check(copy, entry.manifest.files[name], shown_as=entry.paths[name])
        yield copies
    finally:
        for copy in copies.values():
            copy.unlink(missing_ok=True)


@contextlib.contextmanager
def reading(folder: Path) -> Iterator[Entry]:
    """Opens a bundle as `read` does, and makes a save over it wait until the block has opened the files it needs."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # `read` says what is wrong with the folder.
            stack.enter_context(Hold(folder))
        yield read(folder)


def read(folder: Path) -> Entry:
    """Opens a bundle, and checks the hash of every file."""
    if not is_bundle(folder):
        problem = f"has no {MANIFEST}" if folder.is_dir() else "is not a folder"
        raise TankError(f"{folder} is not a bundle: it {problem}.\nMake one with: tankrun compile MODEL -o FOLDER")
    manifest = Manifest.read(folder / MANIFEST)
    paths = {name: folder.absolute() / name for name in manifest.files}
    for name, path in paths.items():
        _check(path, manifest.files[name], shown_as=path)
    return Entry(manifest, paths)


def _files_of_earlier_bundle(folder: Path) -> set[str]:
    """Returns the files that an earlier save wrote, whether or not it finished."""
    present = {name for name in (os.listdir(folder) if folder.exists() else ()) if not leftovers.is_partial(name)}
    unfinished = set[str]()
    with contextlib.suppress(FileNotFoundError):
        unfinished = present & {*(folder / _UNFINISHED).read_text(errors="replace").splitlines()}
    try:
        return unfinished | set(Manifest.read(folder / MANIFEST).files)
    except (NewerFormatError, UnreadableError):
        raise
    except TankError:
        if present - unfinished - {_UNFINISHED}:
            doubt = f", or a bundle whose {MANIFEST} is damaged" if MANIFEST in present else ""
            raise TankError(
                f"{folder} holds files that are not a bundle's{doubt}.\nSave to a new or empty folder."
            ) from None
        return unfinished


def _check(path: Path, expected: Blob, shown_as: Path) -> None:
    try:
        found = hash_file(path)
    except OSError as error:
        remedy = "Make it readable" if isinstance(error, PermissionError) else "Copy or build the bundle again"
        raise TankError(f"Cannot read {shown_as}: {error.strerror}.\n{remedy}.") from error
    if found != expected:
        raise TankError(
            f"{shown_as} is damaged: its SHA-256 is {found.sha256}, and the manifest says {expected.sha256}.\n"
            "Copy it again, or compile the model again."
        )
