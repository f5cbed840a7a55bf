"""IREE's native module, without the `iree.runtime` package around it.

That package imports ml_dtypes, which alone takes longer than the rest of a cached run.
"""

from __future__ import annotations

import ctypes
from typing import Any

from iree._runtime.libs import _runtime

iree: Any = _runtime


def keep_forever(native: object) -> None:
    """Leaks an object on purpose: a buffer that is freed after its device is a crash, also at exit."""
    iree.disable_leak_checker()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(native))


def status_of(error: Exception) -> str:
    """The part of an IREE error that speaks to a user: its status and message, less the C source path."""
    first_line = str(error).strip().partition("\n")[0]
    _, separator, status = first_line.partition(".c:")
    return status.partition(": ")[2] if separator else first_line
