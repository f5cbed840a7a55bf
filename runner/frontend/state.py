"""Finds the tensors that a model keeps and changes from call to call, and lets a trace treat them as inputs."""

from __future__ import annotations

import contextlib
import operator
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from runner.core.interface.arrays import Array
from runner.frontend.watch import memory_of
from runner.graph import nodes

PREFIX = "state."
"""The name of an input or output that is state begins with this."""

Kept = Mapping[str, torch.Tensor]
Tensors = list[torch.Tensor]
Slots = dict[int, tuple[Any, str]]

_IN_PLACE = re.compile(r"[a-z]\w*[^_]_|__i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor)__|__setitem__")


def changed_in(exported: ExportedProgram, assigned: Container[str]) -> dict[str, torch.Tensor]:
    """Returns the kept tensors that the traced call writes to, and the `assigned` buffers, by their paths."""
    written = {_base_of(node).name for call in exported.graph.nodes for node in _written_by(call)}
    stored: dict[str | None, Any] = {**exported.state_dict, **exported.constants}
    specs = (spec for spec in exported.graph_signature.input_specs if spec.kind != InputKind.USER_INPUT)
    paths = ((str(spec.target).removeprefix("model."), spec) for spec in specs)
    return {path: stored[spec.target] for path, spec in paths if spec.arg.name in written or path in assigned}


@contextlib.contextmanager
def watching(model: torch.nn.Module | None) -> Iterator[set[str]]:
    """Undoes what a trace does to real tensors. The set ends up with the buffers that were assigned new values."""
    before, assigned, undo = dict(model.named_buffers()) if model is not None else {}, set[str](), _UndoLog()
    try:
        with undo:
            yield assigned
    finally:
        for _, memory, content in reversed(undo.saved.values()):
            memory[:] = content
    for name, new in model.named_buffers() if model is not None else ():
        if (old := before.get(name, new)) is not new and str((old.shape, old.dtype)) == str((new.shape, new.dtype)):
            assigned.add(name)


def call_with(
    model: torch.nn.Module | None, kept: Kept, tensors: Sequence[torch.Tensor], call: Callable[[], Tensors]
) -> tuple[Tensors, Tensors]:
    """Makes the call with `tensors` in place of those that the model keeps. Returns its results, and their new values.

    A buffer is swapped, since the model may also assign a new tensor to it. The model can reach any other tensor in any
    way, as it does those of a transformers `StaticCache`, so that is replaced wherever an op is given it.
    """
    if not kept:
        return call(), []
    stand_ins = {id(old): new for old, new in zip(kept.values(), tensors, strict=True)}
    with _slots_of(model, kept) as slots:
        for n, (table, name) in slots.items():
            stand_ins[id(table[name])] = tensors[n]
            table[name] = tensors[n]
        with _Substitution(stand_ins):
            results = call()
        return [stand_ins.get(id(x), x) for x in results], _current(slots, tensors)


def call_unchanged(
    model: torch.nn.Module | None, kept: Kept, tensors: Sequence[torch.Tensor], call: Callable[[], Tensors]
) -> tuple[Tensors, Tensors]:
    """Does what `call_with` does by copying the values into the model's own tensors, which are then restored.

    Verification uses this. It shows if the model also reaches one of them through a view, which `call_with` misses.
    """
    if not (own := [*kept.values()]):
        return call(), []
    before = [x.clone() for x in own]
    try:
        with _slots_of(model, kept) as slots:
            for x, value in zip(own, tensors, strict=True):
                x.copy_(value)
            results = [x.clone() for x in call()]
            return results, [x.clone() for x in _current(slots, own)]
    finally:
        for x, value in zip(own, before, strict=True):
            x.copy_(value)


@contextlib.contextmanager
def _slots_of(model: torch.nn.Module | None, kept: Kept) -> Iterator[Slots]:
    """Gives the table and the name of each kept tensor that is a buffer or a parameter, and afterwards puts it back."""
    tables = {
        f"{path}.{name}".lstrip("."): (table, name)
        for path, part in (model.named_modules() if model is not None else ())
        for table in (part._buffers, part._parameters)
        for name in table
    }
    slots: Slots = {n: tables[path] for n, path in enumerate(kept) if path in tables}
    originals = [table[name] for table, name in slots.values()]
    try:
        yield slots
    finally:
        for (table, name), original in zip(slots.values(), originals, strict=True):
            table[name] = original


def _current(slots: Slots, tensors: Sequence[torch.Tensor]) -> Tensors:
    return [slots[n][0][slots[n][1]] if n in slots else x for n, x in enumerate(tensors)]


class _Substitution(TorchFunctionMode):
    def __init__(self, stand_ins: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        given, kwargs = tree_map_only(torch.Tensor, lambda x: self._stand_ins.get(id(x), x), (args, kwargs or {}))
        result = func(*given, **kwargs)
        # After `x += 1`, the model must still hold its own x.
        return args[0] if args and result is given[0] else result


class _UndoLog(TorchFunctionMode):
    """Saves each real tensor that an op is about to change. Tracing runs an op for real if it has no traced operand."""

    def __init__(self) -> None:
        super().__init__()
        self.saved: dict[tuple[int, int], tuple[torch.Tensor, Array, Array]] = {}
        """Each address and length has the tensor that keeps that memory alive, the memory, and its first content."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if args and _IN_PLACE.fullmatch(getattr(func, "__name__", "")) and _is_real(x := args[0]):
            with torch._C.DisableTorchFunction():
                memory = memory_of(x)
            if (region := (memory.ctypes.data, len(memory))) not in self.saved:
                self.saved[region] = x, memory, memory.copy()
        return func(*args, **kwargs or {})


def _is_real(x: object) -> bool:
    """Tells whether it is a plain tensor in the host's memory. Those inside `vmap` look plain, and have no memory."""
    return type(x) is torch.Tensor and x.is_cpu and torch._C._has_storage(x)


def _written_by(node: Node) -> list[Node]:
    if not isinstance(node.target, torch._ops.OpOverload) or not node.target._schema.is_mutable:
        return []
    named, parameters = nodes.arguments(node), node.target._schema.arguments
    written = (named[item.name] for item in parameters if item.alias_info and item.alias_info.is_write)
    return [item for item in written if isinstance(item, Node)]


def _base_of(node: Node) -> Node:
    """Follows views, and the results of ops that work in place, back to the tensor whose memory they share."""
    results = getattr(getattr(node.target, "_schema", None), "returns", None)
    is_alias = node.target is operator.getitem or (results and results[0].alias_info)
    return _base_of(nodes.operand(node)) if is_alias else node
