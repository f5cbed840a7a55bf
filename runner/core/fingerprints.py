"""Hashes tankrun's own code, so that cached programs and tuning records go stale when that code changes.

Each digest names the packages that it leaves out. A package that is added or renamed is therefore covered at once.
"""

from __future__ import annotations

import functools
import hashlib

from runner.core import toolchain

_OUTSIDE_A_BUILD = ("cli", "perf", "testing", "tuning")
_OUTSIDE_CODE_GENERATION = (*_OUTSIDE_A_BUILD, "api", "builder", "frontend", "runtime")


def of_builder() -> str:
    """Returns the digest in a program's key. It covers all code that can change what a build produces."""
    return _digest(_OUTSIDE_A_BUILD)


def of_code_generators() -> str:
    """Returns the digest in a tuning record's scope. It covers IREE's version and the code that writes a program."""
    return hashlib.sha256(f"{toolchain.iree_version()} {_digest(_OUTSIDE_CODE_GENERATION)}".encode()).hexdigest()[:16]


@functools.cache
def _digest(excluded: tuple[str, ...]) -> str:
    digest = hashlib.sha256()
    for path in sorted(toolchain.PACKAGE_FOLDER.rglob("*.py")):
        if (name := path.relative_to(toolchain.PACKAGE_FOLDER)).parts[0] not in excluded:
            digest.update(name.as_posix().encode() + b"\0" + path.read_bytes() + b"\0")
    return digest.hexdigest()
