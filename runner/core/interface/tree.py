"""Describes the nesting of a model's arguments and results as plain data, so that a bundle needs no classes."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from runner.core.interface.arrays import is_tensor
from runner.core.interface.result_objects import NamedOutputs, member_of, origin_of, revived
from runner.errors import UsageError

Constructors = dict[str, Callable[[dict[Any, Any]], Any]]
"""Constructors map the name of each result class to a function that makes an instance from its fields."""

Order = Literal["any", "positional", "fixed"]
"""A model ignores a dict's order ("any"), ignores its keys ("positional"), or may depend on both ("fixed")."""

_PLAIN = (type(None), bool, int, float, str)


class Outputs(Mapping[Any, Any]):
    """Stands in for a model's own result class. It is a mapping that can also be read by attribute or position."""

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
    """This is a constant's value as JSON, or the name of a container's class if that is not built in."""
    origin: str = ""
    """This names a constant's class, if JSON has no such type."""
    member: str = ""
    """For an Enum member, this holds its name and its value as JSON."""

    def build(self, leaves: Iterator[Any], constructors: Constructors) -> Any:
        """Builds a value of this structure around the given tensors."""
        if self.kind == "tensor":
            return next(leaves)
        if self.kind == "constant":
            return self._constant(constructors)
        items = [child.build(leaves, constructors) for child in self.children]
        if self.text in constructors or self.kind == "object":
            return constructors.get(self.text, Outputs)(dict(zip(self.keys, items, strict=True)))
        if self.kind == "dict":
            return dict(zip(self.keys, items, strict=True))
        if self.text and any(isinstance(key, str) for key in self.keys):
            return NamedOutputs.of(dict(zip(map(str, self.keys), items, strict=True)))
        return items if self.kind == "list" else tuple(items)

    def collect(self, value: Any, path: str, leaves: list[Any], order: Order = "any") -> None:
        """Appends a value's tensors to `leaves`. Raises unless the value has this structure and these constants."""
        if self.kind == "tensor":
            if not is_tensor(value):
                raise UsageError(f"`{path}` must be a tensor or a NumPy array, not {type(value).__name__}.")
            leaves.append(value)
        elif self.kind == "constant":
            if not self._is_constant(value):
                fixed = repr(self._constant({})) if self.member else self.text
                raise UsageError(
                    f"`{path}` was fixed at {fixed} when the model was compiled, and is now "
                    f"{literal(value) or 'a ' + type(value).__name__}.\nCompile the model again with that value."
                )
        else:
            fields = fields_of(value)
            if fields is None or fields.keys() != set(self.keys):
                found = type(value).__name__ if fields is None else f"one with {list(fields)}"
                raise UsageError(f"`{path}` must be a {self.kind} with the items {list(self.keys)}, not {found}.")
            keys = tuple(fields) if order != "any" and isinstance(value, Mapping) else self.keys
            if keys != self.keys and (order == "fixed" or self.kind != "dict"):
                raise out_of_order(f"the items of `{path}`", self.keys)
            for key, child in zip(keys, self.children, strict=True):
                child.collect(fields[key], join(path, key), leaves, order)

    def _constant(self, constructors: Constructors) -> Any:
        if self.origin + self.member in constructors:
            return constructors[self.origin + self.member]({})
        return revived(self.origin, self.text, self.member) if self.origin else json.loads(self.text)

    def _is_constant(self, value: Any) -> bool:
        if self.member:  # The class may be a stand-in, or come from a script that was `__main__` then.
            is_alike = isinstance(value, enum.Enum) and self.origin.endswith(f".{type(value).__name__}")
            return is_alike and member_of(value) == self.member
        return literal(value) == self.text or (
            isinstance(value, np.dtype) and json.dumps(f"torch.{value}") == self.text
        )


def out_of_order(what: str, keys: Sequence[str | int]) -> UsageError:
    return UsageError(
        f"The model depends on the order of {what}, and was compiled for {list(keys)}.\n"
        "Pass them in that order, or compile the model again for this one."
    )


def flatten(value: Any, path: str, leaves: dict[str, Any], constructors: Constructors) -> Tree:
    """Returns a value's structure. Its tensors go into `leaves` by path, and its classes into `constructors`."""
    if is_tensor(value):
        name = path or "output"
        while name in leaves:
            name += "_"
        leaves[name] = value
        return Tree("tensor")
    if (text := literal(value)) is not None:
        if isinstance(value, enum.Enum):
            constructors[origin_of(type(value)) + member_of(value)] = lambda _: value
            return Tree("constant", text=text, origin=origin_of(type(value)), member=member_of(value))
        return Tree("constant", text=text, origin="" if type(value) in _PLAIN else origin_of(type(value)))
    if type(value).__module__ == "transformers.cache_utils":
        return flatten(_cache_as_tensors(value), path, leaves, constructors)
    if (fields := fields_of(value)) is None or not all(map(_is_key, fields)):
        raise UsageError(
            f"`{path or 'output'}` is a {type(value).__name__}, which cannot pass into or out of a compiled model.\n"
            "Use tensors, numbers, text and None, in tuples, lists, dataclasses and dicts with text or integer keys."
        )
    children = tuple(flatten(item, join(path, key), leaves, constructors) for key, item in fields.items())
    if type(value) is dict:
        return Tree("dict", tuple(fields), children)
    name = "" if type(value) in (tuple, list) else origin_of(type(value))
    if name:
        constructors[name] = _constructor(value)
    if isinstance(value, tuple | list):
        return Tree("list" if isinstance(value, list) else "tuple", tuple(fields), children, name)
    return Tree("object", tuple(fields), children, name)


def replace_tensors(value: Any, leaves: Iterator[Any]) -> Any:
    """Copies a value that `flatten` accepts, replacing its tensors with the next ones from `leaves`."""
    if is_tensor(value):
        return next(leaves)
    if literal(value) is not None or (fields := fields_of(value)) is None:
        return value
    return rebuilt(value, {key: replace_tensors(item, leaves) for key, item in fields.items()})


def rebuilt(container: Any, fields: dict[Any, Any]) -> Any:
    """Makes a container of the same class, with other contents."""
    return _constructor(container)(fields)


def literal(value: Any) -> str | None:
    """Returns a constant as text that is equal exactly when the values are, or None for any other value."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in _PLAIN:
        return json.dumps(value)
    is_named = isinstance(value, enum.Enum) or type(value).__name__ in ("dtype", "device")
    return json.dumps(str(value)) if is_named else None


def join(path: str, key: str | int) -> str:
    if path:
        return f"{path}.{key}"
    return f"output{key}" if isinstance(key, int) else key


def fields_of(value: Any) -> dict[Any, Any] | None:
    """Returns a container's contents by name or by position, and None for anything else."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        names = getattr(value, "_fields", None) or getattr(value, "__match_args__", None) or range(len(value))
        return dict(zip(names, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _is_key(key: object) -> bool:
    return isinstance(key, str | int) and not isinstance(key, bool)


def _constructor(like: Any) -> Callable[[dict[Any, Any]], Any]:
    """Returns a function that makes such a container. It does not keep `like`, whose tensors may be large."""
    cls: Any = type(like)
    if dataclasses.is_dataclass(like) and not isinstance(like, Mapping):
        return functools.partial(_dataclass_of, cls)
    if dataclasses.is_dataclass(like) or hasattr(cls, "_fields"):
        return lambda fields: cls(**fields)
    if isinstance(like, collections.defaultdict):
        return functools.partial(cls, like.default_factory)
    if isinstance(like, NamedOutputs):
        return NamedOutputs.of
    return cls if isinstance(like, Mapping) else lambda fields: cls(fields.values())


def _dataclass_of(cls: Any, fields: dict[str, Any]) -> Any:
    """Builds a dataclass and then resets its fields, because they have already been through `__post_init__` once."""
    made = cls(**{field.name: fields[field.name] for field in dataclasses.fields(cls) if field.init})
    for name, item in fields.items():
        object.__setattr__(made, name, item)
    return made


def _cache_as_tensors(cache: Any) -> tuple[Any, ...]:
    """Converts a key-value cache to each layer's (keys, values), which is how a compiled model returns it."""
    if hasattr(cache, "self_attention_cache"):
        return _cache_as_tensors(cache.self_attention_cache), _cache_as_tensors(cache.cross_attention_cache)
    return tuple((layer.keys, layer.values) for layer in cache.layers)
