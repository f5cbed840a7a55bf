"""The tank is a content-addressed, hash-checked store of compiled models, shared through GCS, HTTP or a folder."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tank.errors import TankError, TankWarning

if TYPE_CHECKING:
    from tank.api import Tank, download_model

__all__ = ["Tank", "TankError", "TankWarning", "download_model"]


def __getattr__(name: str) -> Any:
    """Imports the public names on first use, so that importing the package does no work."""
    if name not in __all__:
        raise AttributeError(f"module 'tank' has no attribute {name!r}")
    return getattr(importlib.import_module("tank.api"), name)
