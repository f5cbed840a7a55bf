"""Explains the absence of a package that only the runtime-only install lacks."""

from __future__ import annotations

import contextlib
import shlex
import sys
from collections.abc import Iterator

from tank.errors import TankError

# A plain install has these modules, and one that only runs bundles does not.
_LEFT_OUT = {
    "cryptography",
    "filelock",
    "flatbuffers",
    "google",
    "google_crc32c",
    "iree.compiler",
    "jinja2",
    "requests",
    "rich",
    "sympy",
    "torch",
    "urllib3",
    "yaml",
}


def how_to_install(package: str, purpose: str = "This") -> str:
    """Returns the message for a missing dependency. pip adds what is missing to the tankrun that is installed."""
    command = shlex.join([sys.executable, "-m", "pip", "install", "tankrun"])
    return f"{purpose} needs {package}, which a runtime-only install of tankrun lacks.\nTo add the rest, run {command}"


@contextlib.contextmanager
def explained(kind: type[Exception] = TankError) -> Iterator[None]:
    """Turns a failure to import one of tankrun's own dependencies into an error of this kind."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _LEFT_OUT:
            raise
        raise kind(how_to_install(error.name)) from error
