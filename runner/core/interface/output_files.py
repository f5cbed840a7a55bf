"""Checks and writes the files that flags such as --report ask for."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from runner.errors import UsageError
from tank import leftovers
from tank.errors import writing_to
from tank.files import write_atomically

_LONGEST_NAME = 120


def checked(name: str | os.PathLike[str], flag: str) -> Path:
    """Returns the path, or raises if it cannot be written, so that a mistake shows before a long run."""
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
        if path.exists() and not path.is_file():  # A rename would replace a pipe or a device.
            path.write_bytes(content)
        else:
            leftovers.clear(path.resolve().parent)
            write_atomically(path.resolve(), content)


def folder_name(words: str, identity: str) -> str:
    """Returns a safe, readable folder name. A hash of `identity` separates names that differ only in punctuation."""
    readable = re.sub(r"[^\w.]+", "-", words, flags=re.ASCII).strip("-.")[:_LONGEST_NAME]
    return f"{readable}-{hashlib.sha256(identity.encode(errors='replace')).hexdigest()[:6]}"


def refuse_clashes(paths: Mapping[str, str | os.PathLike[str] | None]) -> None:
    """Raises if two flags would write the same file. `paths` maps each flag to its file."""
    seen: dict[str, str] = {}
    for flag, path in paths.items():
        if path is None or path in ("-", os.devnull):
            continue
        if (other := seen.setdefault(os.path.realpath(os.path.expanduser(path)), flag)) != flag:
            raise UsageError(f"{other} and {flag} would both write {path}.\nGive each a file of its own.")
