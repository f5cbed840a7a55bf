"""What a node is: its shape, its arguments, and whether a call can change its value."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

aten = torch.ops.aten

Shape = tuple[int, ...]


def value(node: Node) -> torch.Tensor:
    """The fake tensor that stands for the node's result."""
    result: torch.Tensor = node.meta["val"]
    return result


def is_tensor(argument: object) -> bool:
    return isinstance(argument, Node) and isinstance(argument.meta.get("val"), torch.Tensor)


def shape(node: Node) -> Shape:
    return tuple(value(node).shape)


def numel(node: Node) -> int:
    return math.prod(shape(node))


def is_float32(*nodes: Node) -> bool:
    """Whether the kernels can take these tensors: float32, and not empty."""
    return all(value(node).dtype == torch.float32 and numel(node) > 0 for node in nodes)


def is_constant(node: Node) -> bool:
    """Whether the node is computed from weights and literals alone, and so at build time."""
    return bool(node.meta["constant"])


def mark_constancy(node: Node) -> None:
    node.meta["constant"] = all(is_constant(source) for source in node.all_input_nodes)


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


def describe(node: Node) -> str:
    """The op and the module that called it, for messages."""
    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    path = modules[-1].removeprefix("model").removeprefix(".") if modules else ""
    return f"{node.target} in {path}" if path else str(node.target)
