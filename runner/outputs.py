"""Files that a flag asks us to write."""

from __future__ import annotations

import os
from pathlib import Path

from runner.errors import UsageError
from tank.errors import writing_to
from tank.files import write_atomically


def checked(name: str | os.PathLike[str], flag: str) -> Path:
    """A mistake in the path should not wait for the end of a long run."""
    path = Path(name).expanduser()
    if not os.fspath(name) or os.path.isdir(path):
        raise UsageError(f"{flag} needs a file, not {os.fspath(name)!r}.")
    if not os.path.exists(path):
        folder = next(parent for parent in path.absolute().parents if os.path.exists(parent))
        if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
            raise UsageError(f"Cannot write {path}: {folder} is not a writable folder.\nGive {flag} another path.")
    return path


def write(path: Path, content: bytes, flag: str) -> None:
    with writing_to(path, f"give {flag} another path"):
        if path.exists() and not path.is_file():  # A pipe or a device, which a rename would replace.
            path.write_bytes(content)
        else:
            write_atomically(path.resolve(), content)
