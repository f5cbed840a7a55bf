"""Fuses the elementwise ops that follow a kernel into its epilogue.

No activation is matched by name. Any run of the ops below is fused, however the model spells it, up to the last point
where only one of its values is still needed.
"""

from __future__ import annotations

import dataclasses
import heapq
from typing import Any

from torch.fx import Graph, Node

from runner.graph.edit import emit, prune, replace, reshape
from runner.graph.nodes import arguments, aten, is_constant, is_float32, is_tensor, numel, operand, shape
from runner.graph.ops.epilogue import CPU_ONLY, RESULT, Epilogue, EpilogueOp, Operand
from runner.graph.sizes import Formula, product
from runner.graph.views import View

_FUNCTIONS = {
    aten.add.Tensor: "add",
    aten.add.Scalar: "add",
    aten.sub.Tensor: "sub",
    aten.sub.Scalar: "sub",
    aten.mul.Tensor: "mul",
    aten.mul.Scalar: "mul",
    aten.div.Tensor: "div",
    aten.div.Scalar: "div",
    aten.erf.default: "erf",
    aten.tanh.default: "tanh",
    aten.sigmoid.default: "sigmoid",
    aten.sin.default: "sin",
    aten.cos.default: "cos",
}
# Every step is copied for each vector of a register tile, and every operand takes a binding.
_MAX_STEPS = 24
_MAX_OPERANDS = 6


def fuse(graph: Graph, *, on_cpu: bool) -> None:
    # Kernels are visited last first, so that an op which adds two kernels' results is fused into the later one.
    for node in reversed(list(graph.nodes)):
        if isinstance(node.target, EpilogueOp):
            _extend(node, node.target, on_cpu)
    prune(graph)


def _extend(kernel: Node, op: EpilogueOp, on_cpu: bool) -> None:
    builder, best = _EpilogueBuilder(kernel, op), None
    pending = sorted(kernel.users)
    while pending:
        node = heapq.heappop(pending)
        if node in builder.names:
            continue
        if not (on_cpu or runs_on_gpus(node)) or not builder.take(node):
            break
        for user in node.users:
            heapq.heappush(pending, user)
        others = (member for member in builder.names if member is not node)
        if all(user in builder.names for member in others for user in member.users) and builder.epilogue.steps:
            best = node, builder.epilogue, list(builder.operands)
    if best:
        last, epilogue, operands = best
        fused = dataclasses.replace(op, epilogue=epilogue)
        replace(last, lambda _: reshape(emit(fused, *kernel.args, *operands), shape(last)), origin=kernel)


class _EpilogueBuilder:
    """Builds up an epilogue, and records the name that each fused node has in it."""

    def __init__(self, kernel: Node, op: EpilogueOp) -> None:
        self.matrix = (product(op.shape[:-1]), op.shape[-1])
        self.names = {kernel: RESULT}
        self.epilogue = Epilogue()
        self.operands: list[Node] = []

    def take(self, node: Node) -> bool:
        if not is_tensor(node) or not is_float32(node) or numel(node) != self.matrix[0] * self.matrix[1]:
            return False
        if node.target is aten.reshape.default:
            self.names[node] = self.names[node.all_input_nodes[0]]
            return True
        calls = as_calls(node)
        for function, *operands in calls:
            names = [self.epilogue.last if item is None else self._name(item, node) for item in operands]
            if None in names:
                return False
            self.epilogue = self.epilogue.with_step(function, *(name for name in names if name is not None))
        self.names[node] = self.epilogue.last
        return bool(calls) and len(self.epilogue.steps) <= _MAX_STEPS and len(self.operands) <= _MAX_OPERANDS

    def _name(self, argument: Any, user: Node) -> str | float | None:
        if not isinstance(argument, Node):
            return None if isinstance(argument, Formula) else float(argument)
        if argument in self.names:
            return self.names[argument]
        view = View.dense(shape(argument)).broadcast(shape(user)).reshape(self.matrix)
        if not is_float32(argument) or view is None or view.strides[1] not in (0, 1):
            return None
        self.epilogue, name = self.epilogue.with_operand(Operand(view.extent, view.strides[0], view.strides[1] == 1))
        self.operands.append(argument)
        return name


def runs_on_gpus(node: Node) -> bool:
    return _FUNCTIONS.get(node.target) not in CPU_ONLY  # type: ignore[call-overload]


def as_calls(node: Node) -> list[tuple[Any, ...]]:
    """Returns an ATen op as calls of epilogue functions, or no calls. An argument of None means the previous call."""
    if node.target in _FUNCTIONS:
        return [(_FUNCTIONS[node.target], *node.args[:2])] if arguments(node).get("alpha", 1) == 1 else []
    x = node.args[0]
    if node.target is aten.relu.default:
        return [("at_least", x, 0.0)]
    if node.target in (aten.maximum.default, aten.minimum.default) and any(map(is_constant, node.all_input_nodes)):
        x, bound = sorted((operand(node), operand(node, 1)), key=is_constant)
        return [("at_least" if node.target is aten.maximum.default else "at_most", x, bound)]
    if node.target is aten.neg.default:
        return [("mul", x, -1.0)]
    if node.target is aten.gelu.default:
        return [("gelu_tanh" if arguments(node)["approximate"] == "tanh" else "gelu", x)]
    if node.target is aten.leaky_relu.default:
        return [("leaky_relu", x, arguments(node)["negative_slope"])]
    if node.target is aten.pow.Tensor_Scalar and node.args[1] in (2, 3):
        return [("mul", x, x), ("mul", None, x)][: 1 if node.args[1] == 2 else 2]
    if node.target in (aten.hardtanh.default, aten.clamp.default):
        _, low, high = arguments(node).values()
        bounds = [(function, bound) for function, bound in (("at_least", low), ("at_most", high)) if bound is not None]
        return [(function, None if n else x, bound) for n, (function, bound) in enumerate(bounds)]
    return []
