"""The tank: a content-addressed, hash-checked store of compiled models."""

from tank.errors import TankError

__all__ = ["TankError"]
