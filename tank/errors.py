"""Defines the tank's errors and warnings."""

from __future__ import annotations

import errno
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class TankError(Exception):
    """Every tank error that a user can cause derives from this one. Its text names the cause and the remedy."""


class UnknownEntryError(TankError):
    """The tank has no entry with the name or id that was given."""


class NewerFormatError(TankError):
    """A later version of tankrun wrote the file, so it is neither read nor treated as damaged."""


class UnreadableError(TankError):
    """A file or folder exists but cannot be read. It may be intact, so it counts as neither absent nor damaged."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"Cannot read {self.path}: {self.cause}.\nMake it readable, or delete it."

    @classmethod
    def of(cls, path: str | Path, error: OSError) -> UnreadableError:
        """Builds the error for a path, naming a parent folder instead if that is what denies access."""
        candidates = (Path(path), *Path(path).parents) if isinstance(error, PermissionError) else ()
        return cls(next(filter(os.path.lexists, candidates), Path(path)), error.strerror or str(error))


ABSENT = (FileNotFoundError, NotADirectoryError)
"""Only these errors show that a file does not exist. After any other, it may still be there."""


class TankWarning(UserWarning):
    """The work continues, but without a remote or one of its entries."""


def warn(message: str) -> None:
    warnings.warn(message, TankWarning, stacklevel=2)


def printable(text: str) -> str:
    """Escapes line breaks and terminal escape codes, which text from a user or a remote may hold."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


@contextmanager
def writing_to(place: Path, elsewhere: str) -> Iterator[None]:
    """Turns a failure to write into a TankError. `elsewhere` tells how to choose another place."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space there" if is_full else "Make it a folder that you may write to"
        raise TankError(f"Cannot write to {place}: {error.strerror or error}.\n{remedy}, or {elsewhere}.") from error
