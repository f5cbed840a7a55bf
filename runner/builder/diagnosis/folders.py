"""Writes folders of results where the user chose. Each appears whole, and never replaces anything."""

from __future__ import annotations

import contextlib
import filecmp
import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

from tank import leftovers
from tank.files import temporary_name


@contextlib.contextmanager
def draft(parent: Path) -> Iterator[Path]:
    """Gives a private folder in `parent`, which is removed unless it is published."""
    folder = temporary_name(parent.expanduser().absolute() / "draft")
    leftovers.clear(folder.parent)
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def publish(folder: Path, name: str) -> Path:
    """Renames a draft to the first free one of `name`, `name-2` and so on, or reuses a folder with equal files."""
    files = [path.name for path in folder.iterdir()]
    for number in itertools.count(1):
        destination = folder.with_name(name if number == 1 else f"{name}-{number}")
        with contextlib.suppress(FileExistsError):
            destination.mkdir()  # Claims the name, which a rename alone would take from an empty folder.
            return folder.replace(destination)
        if filecmp.cmpfiles(folder, destination, files, shallow=False)[0] == files:
            break
    return destination
