"""Locates IREE's command-line tools and reads installed versions, without importing those packages."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
from pathlib import Path

from runner.errors import UsageError
from tank import packages

PACKAGE_FOLDER = Path(__file__).parents[1]
"""The package `runner` is installed in this folder."""


def runtime_tool(name: str) -> Path:
    return _folder("iree._runtime_libs", "iree-base-runtime") / name


def compiler_tool(name: str) -> Path:
    return _folder("iree.compiler", "iree-base-compiler") / "_mlir_libs" / name


@functools.cache
def version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def iree_version() -> str:
    """Returns the runtime's version. The compiler is pinned to the same one, but a host that only runs may lack it."""
    return version("iree-base-runtime") or "unknown"


def _folder(package: str, distribution: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        raise UsageError(packages.how_to_install(distribution))
    return Path(next(iter(spec.submodule_search_locations)))
