"""The nesting of a model's arguments and results, kept as data so that a bundle needs no classes."""

from __future__ import annotations

import dataclasses
import enum
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from runner.errors import UsageError
from runner.interface.arrays import is_tensor

Constructors = dict[str, Callable[[dict[Any, Any]], Any]]
"""For each class of result object, by name, how to make one from its fields."""


class Outputs(Mapping[Any, Any]):
    """Stands in for a model's own result class: a mapping that also answers attributes and positions."""

    def __init__(self, fields: Mapping[Any, Any]) -> None:
        self._fields = dict(fields)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) or (isinstance(key, int) and key not in self._fields):
            return self.to_tuple()[key]
        return self._fields[key]

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["_fields"][name]
        except KeyError:
            raise AttributeError(f"the model has no output {name!r}") from None

    def __contains__(self, key: object) -> bool:
        return key in self._fields

    def __iter__(self) -> Iterator[Any]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"Outputs({self._fields!r})"

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self._fields.values())


@dataclass(frozen=True)
class Tree:
    kind: Literal["tensor", "constant", "tuple", "list", "dict", "object"]
    keys: tuple[str | int, ...] = ()
    children: tuple[Tree, ...] = ()
    text: str = ""
    """A constant's value, or the name of an object's class."""

    def build(self, leaves: Iterator[Any], constructors: Constructors) -> Any:
        """A value of this shape around the given tensors."""
        if self.kind == "tensor":
            return next(leaves)
        if self.kind == "constant":
            return json.loads(self.text)
        items = [child.build(leaves, constructors) for child in self.children]
        if self.kind in ("tuple", "list"):
            return items if self.kind == "list" else tuple(items)
        fields = dict(zip(self.keys, items, strict=True))
        return fields if self.kind == "dict" else constructors.get(self.text, Outputs)(fields)

    def collect(self, value: Any, path: str, leaves: list[Any]) -> None:
        """Appends the tensors of a value that must have this shape and these constants."""
        if self.kind == "tensor":
            if not is_tensor(value):
                raise UsageError(f"`{path}` must be a tensor or a NumPy array, not {type(value).__name__}.")
            leaves.append(value)
        elif self.kind == "constant":
            if literal(value) != self.text:
                raise UsageError(
                    f"`{path}` was fixed at {self.text} when the model was compiled, and is now "
                    f"{literal(value) or 'a ' + type(value).__name__}.\nCompile the model again with that value."
                )
        else:
            fields = _fields(value)
            if fields is None or fields.keys() != set(self.keys):
                found = type(value).__name__ if fields is None else f"one with {list(fields)}"
                raise UsageError(f"`{path}` must be a {self.kind} with the items {list(self.keys)}, not {found}.")
            for key, child in zip(self.keys, self.children, strict=True):
                child.collect(fields[key], join(path, key), leaves)


def flatten(value: Any, path: str, leaves: dict[str, Any], constructors: Constructors) -> Tree:
    """Describes a value. Its tensors go into `leaves` by path, and its classes into `constructors`."""
    if is_tensor(value):
        name = path or "output"
        while name in leaves:
            name += "_"
        leaves[name] = value
        return Tree("tensor")
    if (text := literal(value)) is not None:
        return Tree("constant", text=text)
    if type(value).__module__ == "transformers.cache_utils":
        return flatten(_cache_as_tensors(value), path, leaves, constructors)
    if (fields := _fields(value)) is None or not all(isinstance(key, str | int) for key in fields):
        raise UsageError(
            f"`{path or 'output'}` is a {type(value).__name__}, which cannot pass into or out of a compiled model.\n"
            "Use tensors, numbers, text and None, in tuples, lists, dicts and dataclasses."
        )
    children = tuple(flatten(item, join(path, key), leaves, constructors) for key, item in fields.items())
    if type(value) in (tuple, list, dict):
        return Tree(
            "dict" if type(value) is dict else "list" if type(value) is list else "tuple", tuple(fields), children
        )
    name = f"{type(value).__module__}.{type(value).__qualname__}"
    constructors[name] = _constructor(type(value))
    return Tree("object", tuple(fields), children, name)


def replace_tensors(value: Any, leaves: Iterator[Any]) -> Any:
    """A copy of a value that `flatten` accepts, with other tensors in it."""
    if is_tensor(value):
        return next(leaves)
    if literal(value) is not None or (fields := _fields(value)) is None:
        return value
    return _constructor(type(value))({key: replace_tensors(item, leaves) for key, item in fields.items()})


def literal(value: Any) -> str | None:
    """A constant as text that is equal just when the values are, or None if it is no constant."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return json.dumps(value)
    is_named = isinstance(value, enum.Enum) or type(value).__name__ in ("dtype", "device")
    return json.dumps(str(value)) if is_named else None


def join(path: str, key: str | int) -> str:
    if isinstance(key, int):
        return f"{path}.{key}" if path else f"output{key}"
    return f"{path}.{key}" if path else key


def _fields(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        names = getattr(value, "_fields", None) or getattr(value, "__match_args__", None) or range(len(value))
        return dict(zip(names, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _constructor(cls: Any) -> Callable[[dict[Any, Any]], Any]:
    if dataclasses.is_dataclass(cls) or hasattr(cls, "_fields"):
        return lambda fields: cls(**fields)
    return cls if issubclass(cls, Mapping) else lambda fields: cls(fields.values())


def _cache_as_tensors(cache: Any) -> tuple[Any, ...]:
    """A key-value cache leaves a compiled model as each layer's (keys, values)."""
    if hasattr(cache, "self_attention_cache"):
        return _cache_as_tensors(cache.self_attention_cache), _cache_as_tensors(cache.cross_attention_cache)
    return tuple((layer.keys, layer.values) for layer in cache.layers)
