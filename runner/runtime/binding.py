"""Imports IREE's native module without the `iree.runtime` package around it.

That package imports ml_dtypes, which alone takes longer than the rest of a cached run.
"""

from __future__ import annotations

import ctypes
from typing import Any

from iree._runtime.libs import _runtime

iree: Any = _runtime


def keep_forever(native: object) -> None:
    """Leaks an object on purpose, because IREE crashes if a buffer is freed after its device, even at exit."""
    iree.disable_leak_checker()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(native))


def status_of(error: Exception) -> str:
    """Returns the status and the message of an IREE error, without the path of the C file that raised it."""
    first_line = str(error).strip().partition("\n")[0]
    _, separator, status = first_line.partition(".c:")
    return status.partition(": ")[2] if separator else first_line
