"""Adds and replaces the nodes of a graph, and keeps their shapes and source locations up to date."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any

from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_map_only

from runner.graph.host import ON_HOST, small_sizes
from runner.graph.nodes import ASSERTION, Shape, aten, mark_constancy, shape, value
from runner.graph.sizes import SYMBOLIC, Size, as_symbolic, size_of

Rule = Callable[[Node], Node | None]
"""A rule inspects one node and emits its replacement, or returns None to keep the node."""

_ORIGIN = ("nn_module_stack", "stack_trace", "custom")


def emit(target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """Adds a call at the insertion point of the graph that its arguments belong to."""
    sources: list[Node] = []
    map_arg((args, kwargs), sources.append)
    return emit_beside(sources[0], target, *args, **kwargs)


def emit_beside(neighbour: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """Adds a call at the insertion point of `neighbour`'s graph. The call need not have a node as an argument."""
    node = neighbour.graph.call_function(target, args, kwargs)
    mode = detect_fake_mode(neighbour.meta["val"])
    assert mode and mode.shape_env
    # A result depends only on its operands' shapes and dtypes. Layers repeat those, and dynamic ones take SymPy long.
    results: dict[object, Any] = vars(mode.shape_env).setdefault("tankrun_results", {})
    key = target, repr(map_arg((args, kwargs), _type_of)), len(mode.shape_env.replacements)
    if key not in results:
        # PyTorch's guards on the result's strides must not restrict the model's sizes. Without the Python dispatcher,
        # some ops would replace dynamic sizes by the example's, and so would a broadcast where the example's is 1.
        with mode, mode.shape_env.suppress_guards(), enable_python_dispatcher(), small_sizes(True):
            results[key] = _result_of(target, *map_arg(as_symbolic((args, kwargs)), lambda source: source.meta["val"]))
    node.meta["val"] = results[key]
    mark_constancy(node)
    return node


def _type_of(node: Node) -> Any:
    return tree_map_only(Tensor, lambda x: f"{x.dtype}{[*map(size_of, x.shape)]}", node.meta["val"])


def _result_of(target: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if target is aten.reshape.default and -1 not in map(size_of, args[1]):
        # PyTorch would work the shape out again, and may misplace an axis whose size is 1 in the example.
        return args[0].new_empty(args[1])
    if target is aten.permute.default:
        return args[0].new_empty([args[0].shape[axis] for axis in args[1]])
    return target(*args, **kwargs)


def scalar(neighbour: Node, number: complex, dtype: Any) -> Node:
    return emit_beside(neighbour, aten.full.default, [], number, dtype=dtype)


def reshape(node: Node, sizes: Sequence[Size]) -> Node:
    return node if shape(node) == tuple(sizes) else emit(aten.reshape.default, node, list(sizes))


def permute(node: Node, order: Sequence[int]) -> Node:
    return emit(aten.permute.default, node, list(order))


def narrow(node: Node, dim: int, start: Size, length: Size) -> Node:
    return emit(aten.slice.Tensor, node, dim, start, start + length)


def cast(node: Node, dtype: Any) -> Node:
    return node if value(node).dtype == dtype else emit(aten._to_copy.default, node, dtype=dtype)


def with_rank(node: Node, rank: int) -> Node:
    """Returns the node with leading axes of size 1 added, as broadcasting to that rank would add them."""
    sizes: Shape = shape(node)
    return reshape(node, (1,) * (rank - len(sizes)) + sizes)


def with_origin(node: Node, origin: Node) -> Node:
    """Copies the module path and the source line of `origin` to the node, and returns the node."""
    node.meta.update({key: origin.meta[key] for key in _ORIGIN if key in origin.meta})
    return node


def replace(node: Node, rule: Rule, origin: Node | None = None) -> None:
    """Replaces `node` by what the rule emits just before it. New nodes get the source line of `origin` or `node`."""
    previous = node.prev
    with node.graph.inserting_before(node):
        replacement = rule(node)
    while (previous := previous.next) is not node:
        if not any(key in previous.meta for key in _ORIGIN):
            with_origin(previous, origin or node)
    if replacement is not None and replacement is not node:
        node.replace_all_uses_with(replacement)
        _erase_unused(node)


def apply(graph: Graph, targets: Container[Any], rule: Rule) -> None:
    """Runs the rule on every call of one of the targets that has users, in execution order."""
    for node in list(graph.nodes):
        if node.op == "call_function" and node.users and node.target in targets:
            replace(node, rule)
    prune(graph)


def prune(graph: Graph) -> None:
    """Removes unused calls. Captured graphs are functional, so only assertions and host steps must stay."""
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and node.target not in (ASSERTION, ON_HOST):
            graph.erase_node(node)


def inline_sizes(graph: Graph) -> None:
    """Replaces the nodes that compute sizes by formulas, so that all remaining nodes compute tensors."""

    def inlined(node: Node) -> Any:
        return size_of(node.meta["val"]) if isinstance(node.meta.get("val"), SYMBOLIC) else node

    for node in graph.nodes:
        node.args, node.kwargs = map_arg((node.args, node.kwargs), inlined)
    prune(graph)


def copy(graph: Graph) -> Graph:
    result = Graph()
    result.output(result.graph_copy(graph, {}))
    return result


def _erase_unused(node: Node) -> None:
    """Erases a dead node and the nodes that only it used, so that later rules see correct user counts."""
    pending = [node]
    while pending:
        node = pending.pop()
        if node.op == "call_function" and not node.users and not node._erased:
            pending += node.all_input_nodes
            node.graph.erase_node(node)
