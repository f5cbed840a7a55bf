"""What a node is: its shape, its arguments, and whether a call can change its value."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from runner.graph.sizes import Size, formulas_in, product, size_of

aten = torch.ops.aten

ASSERTION = aten._assert_async.msg
"""The one op that stays in a graph for its effect. It takes a tensor that must be true, and a message."""

Shape = tuple[Size, ...]

_MODULE_KEY, _TENSORS_KEY = "tankrun.module", "tankrun.tensors"


def value(node: Node) -> torch.Tensor:
    """The fake tensor that stands for the node's result."""
    result: torch.Tensor = node.meta["val"]
    return result


def is_tensor(argument: object) -> bool:
    return isinstance(argument, Node) and isinstance(argument.meta.get("val"), torch.Tensor)


def shape(node: Node) -> Shape:
    return tuple(map(size_of, value(node).shape))


def numel(node: Node) -> Size:
    return product(shape(node))


def is_float32(*nodes: Node) -> bool:
    """Whether the kernels can take these tensors: float32, and not empty."""
    return all(value(node).dtype == torch.float32 and 0 not in shape(node) for node in nodes)


def is_constant(node: Node) -> bool:
    """Whether the node is computed from weights and literals alone, and so at build time."""
    return bool(node.meta["constant"])


def mark_constancy(node: Node) -> None:
    has_dynamic_size = bool(formulas_in((node.args, node.kwargs)))
    node.meta["constant"] = not has_dynamic_size and all(is_constant(source) for source in node.all_input_nodes)


def is_data_dependent(node: Node) -> bool:
    """Whether a size or a Python number in the node's result comes from the values in a tensor."""
    return has_free_unbacked_symbols(node.meta["val"]) if node.meta.get("val") is not None else False


def arguments(node: Node) -> dict[str, Any]:
    """An ATen call's arguments by their names in the op's schema, defaults included."""
    assert isinstance(node.target, torch._ops.OpOverload)
    parameters = node.target._schema.arguments
    named = {parameter.name: parameter.default_value for parameter in parameters}
    return named | dict(zip(named, node.args, strict=False)) | dict(node.kwargs)


def operand(node: Node, position: int = 0) -> Node:
    argument = node.args[position]
    assert isinstance(argument, Node)
    return argument


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def module_of(node: Node) -> str:
    """The path of the module that called the op. Empty for the model's own `forward`."""
    return ["", *modules_of(node)][-1]


def modules_of(node: Node) -> list[str]:
    """The paths of all the modules that the op was called within, outermost first."""
    if annotated := node.meta.get("custom", {}).get(_MODULE_KEY):
        return [str(annotated)]
    paths = [str(path) for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return [path.removeprefix("model").removeprefix(".") for path in paths]


def tensors_of(node: Node) -> tuple[list[str], list[str]]:
    """The names of what the op's part of the model reads and of what it gives, where the model has such names."""
    reads, writes = node.meta.get("custom", {}).get(_TENSORS_KEY, ((), ()))
    return list(reads), list(writes)


@contextmanager
def credited_to(module: str | None, reads: Sequence[str] = (), writes: Sequence[str] = ()) -> Iterator[None]:
    """For a model that has no submodules, but knows names for its parts: the module of the ops traced within."""
    custom = ({_MODULE_KEY: module} if module else {}) | ({_TENSORS_KEY: [[*reads], [*writes]]} if writes else {})
    with torch.fx.traceback.preserve_node_meta(), torch.fx.traceback.annotate(custom):
        yield


def shared_modules(nodes: Sequence[Node]) -> dict[str, Any]:
    """The modules that all of these ops were called within, as the stack of an op that stands for them."""
    first, *others = (node.meta.get("nn_module_stack", {}) for node in nodes)
    return {key: module for key, module in first.items() if all(key in stack for stack in others)}


def describe(node: Node) -> str:
    """The op and the module that called it, for messages."""
    return f"{node.target} in {path}" if (path := module_of(node)) else str(node.target)
