"""Rebuilds the objects in a loaded model's results, whose classes the bundle knows only by name.

A bundle can never cause an import. If a class is not already loaded in this process, a stand-in replaces it.
"""

from __future__ import annotations

import enum
import functools
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from runner.core.interface import dtypes


class NamedOutputs(tuple[Any, ...]):
    """Stands in for a named tuple. It unpacks like one, and its items can be read as attributes or by key."""

    _by_name: dict[str, Any]

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> NamedOutputs:
        made = cls(fields.values())
        vars(made).update(fields, _fields=tuple(fields), _by_name=dict(fields))
        return made

    def __getitem__(self, key: Any) -> Any:
        return self._by_name[key] if isinstance(key, str) else super().__getitem__(key)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self)

    def __getattr__(self, name: str) -> Any:
        if name in ("keys", "items"):
            return getattr(self._by_name, name)
        raise AttributeError(f"the model has no output {name!r}")


def member_of(value: enum.Enum) -> str:
    """Returns an Enum member's name and value as JSON. A value that is no number or string is replaced by the name."""
    return json.dumps([value.name, value.value if isinstance(value.value, int | float | str) else value.name])


def revived(origin: str, text: str, member: str) -> Any:
    """Rebuilds a constant as an object of its own class. `Tree` describes the arguments."""
    plain, torch = json.loads(text), sys.modules.get("torch")
    if member:
        name, value = json.loads(member)
        known = [kind for kind in _subclasses(enum.Enum) if origin_of(kind) == origin]
        if known and name in known[-1].__members__:
            return known[-1][name]
        return known[-1](value) if known and issubclass(known[-1], enum.Flag) else _stand_in(origin, str(name), value)
    if origin == "torch.dtype":
        name = plain.removeprefix("torch.")
        return getattr(torch, name) if torch else dtypes.numpy_dtype(name) if name in dtypes.DTYPES else plain
    if origin == "torch.device":
        return torch.device(plain) if torch else plain
    scalars = [kind for kind in np.sctypeDict.values() if origin_of(kind) == origin]
    return scalars[0](plain) if scalars else plain


def origin_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


@functools.cache
def _stand_in(origin: str, name: str, value: Any) -> enum.Enum:
    kind: Any = enum.Enum(origin.rpartition(".")[2], {name: value}, module=__name__)  # type: ignore[misc]
    member: enum.Enum = kind[name]
    return member


def _subclasses(kind: Any) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)
