"""Finds the tensors that a model keeps and changes from call to call, and lets a trace treat them as inputs."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from runner.graph import nodes

PREFIX = "state."
"""The name of an input or output that is state begins with this."""


def changed_in(exported: ExportedProgram) -> dict[str, torch.Tensor]:
    """Returns the buffers and other kept tensors that the traced call writes to, by their paths in the model."""
    written = {_base_of(node).name for call in exported.graph.nodes for node in _written_by(call)}
    stored: dict[str | None, Any] = {**exported.state_dict, **exported.constants}
    specs = (spec for spec in exported.graph_signature.input_specs if spec.kind != InputKind.USER_INPUT)
    return {str(spec.target).removeprefix("model."): stored[spec.target] for spec in specs if spec.arg.name in written}


@contextlib.contextmanager
def replaced(
    model: torch.nn.Module | None, kept: Mapping[str, torch.Tensor], tensors: Sequence[torch.Tensor]
) -> Iterator[list[torch.Tensor]]:
    """Has the model use `tensors` in place of those that it keeps. The list that it gives ends up with their values.

    A buffer is swapped, since the model may also assign a new tensor to it. The model can reach any other tensor in any
    way, as it does those of a transformers `StaticCache`, so that is replaced wherever an op is given it.
    """
    values, stand_ins = list(tensors), {id(old): new for old, new in zip(kept.values(), tensors, strict=True)}
    tables = {
        f"{path}.{name}".lstrip("."): (table, name)
        for path, part in (model.named_modules() if model is not None else ())
        for table in (part._buffers, part._parameters)
        for name in table
    }
    slots: dict[int, Any] = {n: tables[path] for n, path in enumerate(kept) if path in tables}
    originals = {n: table[name] for n, (table, name) in slots.items()}
    try:
        for n, (table, name) in slots.items():
            table[name] = stand_ins[id(originals[n])] = tensors[n]
        with _Substitution(stand_ins) if kept else contextlib.nullcontext():
            yield values
    finally:
        for n, (table, name) in slots.items():
            values[n], table[name] = table[name], originals[n]


class _Substitution(TorchFunctionMode):
    def __init__(self, stand_ins: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def __torch_function__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, lambda x: self._stand_ins.get(id(x), x), (args, kwargs or {}))
        return op(*args, **kwargs)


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
