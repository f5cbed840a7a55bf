"""Reads the properties of an FX node: its shape, its arguments, its module and whether it is constant."""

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
"""Only this op stays in a graph for its side effect. It takes a tensor that must be true, and a message."""

Shape = tuple[Size, ...]

_MODULE_KEY, _TENSORS_KEY = "tankrun.module", "tankrun.tensors"


def value(node: Node) -> torch.Tensor:
    """Returns the fake tensor that describes the node's result."""
    result: torch.Tensor = node.meta["val"]
    return result


def is_tensor(argument: object) -> bool:
    return isinstance(argument, Node) and isinstance(argument.meta.get("val"), torch.Tensor)


def shape(node: Node) -> Shape:
    return tuple(map(size_of, value(node).shape))


def numel(node: Node) -> Size:
    return product(shape(node))


def is_float32(*nodes: Node) -> bool:
    """Returns whether all of the tensors are float32 and not empty, as tankrun's kernels require."""
    return all(value(node).dtype == torch.float32 and 0 not in shape(node) for node in nodes)


def is_constant(node: Node) -> bool:
    """Returns whether the node depends only on weights and literals, so that it is computed at build time."""
    return bool(node.meta["constant"])


def mark_constancy(node: Node) -> None:
    has_dynamic_size = bool(formulas_in((node.target, node.args, node.kwargs)))
    node.meta["constant"] = not has_dynamic_size and all(is_constant(source) for source in node.all_input_nodes)


def is_data_dependent(node: Node) -> bool:
    """Returns whether a size or a Python number in the node's result depends on the values in a tensor."""
    return has_free_unbacked_symbols(node.meta["val"]) if node.meta.get("val") is not None else False


def arguments(node: Node) -> dict[str, Any]:
    """Returns an ATen call's arguments by their names in the op's schema, including the defaults."""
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
    """Returns the path of the module that called the op, which is empty for the model's own `forward`."""
    return ["", *modules_of(node)][-1]


def modules_of(node: Node) -> list[str]:
    """Returns the paths of all the modules that enclose the op, outermost first."""
    if annotated := node.meta.get("custom", {}).get(_MODULE_KEY):
        return [str(annotated)]
    paths = [str(path) for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return [path.removeprefix("model").removeprefix(".") for path in paths]


def tensors_of(node: Node) -> tuple[list[str], list[str]]:
    """Returns the names of the tensors that the op's original node reads and writes, if it has any, as in ONNX."""
    reads, writes = node.meta.get("custom", {}).get(_TENSORS_KEY, ((), ()))
    return list(reads), list(writes)


@contextmanager
def attributed_to(module: str | None, reads: Sequence[str] = (), writes: Sequence[str] = ()) -> Iterator[None]:
    """Labels the ops traced inside with a module and tensor names, for a model with named nodes but no submodules."""
    custom = ({_MODULE_KEY: module} if module else {}) | ({_TENSORS_KEY: [[*reads], [*writes]]} if writes else {})
    with torch.fx.traceback.preserve_node_meta(), torch.fx.traceback.annotate(custom):
        yield


def shared_modules(nodes: Sequence[Node]) -> dict[str, Any]:
    """Returns the modules that enclose all of these ops, as the `nn_module_stack` of an op that replaces them."""
    first, *others = (node.meta.get("nn_module_stack", {}) for node in nodes)
    return {key: module for key, module in first.items() if all(key in stack for stack in others)}


def describe(node: Node) -> str:
    """Names the op and the module that called it, for use in messages."""
    return f"{node.target} in {path}" if (path := module_of(node)) else str(node.target)
