"""Splits a graph into stages at the steps that run on the host, and writes the host code that joins them.

The whole model was traced at once, with a dimension of its own for each size that depends on data. So every stage
states its sizes in the same dimensions, and only tensors pass from one to the next.

A step runs as early as it can, which lets independent steps share a break. Every other op runs as late as it can, which
keeps it beside the ops that it may be fused with.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch.fx import Graph, Node

from runner.core.interface.dtypes import name_of
from runner.core.interface.host_code import CALL, IF, LOOP, Definitions, HostCode, HostStep
from runner.core.interface.signature import Signature, TensorSpec
from runner.core.interface.sizes import names_in
from runner.core.interface.tree import Tree
from runner.graph import dimensions, host
from runner.graph.evaluate import ancestors, outputs_of
from runner.graph.nodes import ASSERTION, aten, is_constant, module_of, operand, shape, value
from runner.graph.sizes import formulas_in, size_of

_PRODUCTS = (aten.linear.default, aten.mm.default, aten.addmm.default, aten.bmm.default)


@dataclass(frozen=True)
class StageGraph:
    graph: Graph
    signature: Signature


@dataclass(eq=False)
class _Body:
    """Holds the model, or a body of a branch or a loop, as its ops and steps in order."""

    inputs: list[tuple[str, torch.Tensor]] = field(default_factory=list)
    items: list[_Item] = field(default_factory=list)
    outputs: list[Node] = field(default_factory=list)


@dataclass(eq=False)
class _HostCall:
    op: str
    label: str
    inputs: list[Node]
    outputs: list[tuple[str, torch.Tensor]] = field(default_factory=list)
    bodies: list[_Body] = field(default_factory=list)


_Item: TypeAlias = Node | _HostCall


def split(graph: Graph) -> tuple[HostCode, dict[str, StageGraph]]:
    """Returns the host code, and the stages by the names that it calls them."""
    splitter = _Splitter(graph)
    return splitter.code_for(splitter.model, frozenset(), is_model=True), splitter.stages


class _Splitter:
    def __init__(self, graph: Graph) -> None:
        self.stages: dict[str, StageGraph] = {}
        self._graph, placeholders = graph, graph.find_nodes(op="placeholder")
        inputs = [node for node in placeholders if not is_constant(node) and not host.is_found_size(node)]
        self._symbols = dimensions.symbols_in(graph)
        self._on_data = set(inputs)
        """These nodes depend on a tensor. Each stage computes the others for itself, from weights and sizes."""
        for node in graph.nodes:
            if node.target is host.ON_HOST or not self._on_data.isdisjoint(node.all_input_nodes):
                self._on_data.add(node)
        calls = (node for node in graph.nodes if node.op == "call_function")
        self.model = _Body([(node.name, value(node)) for node in inputs], outputs=outputs_of(graph))
        self._parse((node for node in calls if node in self._on_data or node.target is ASSERTION), self.model)

    def _parse(self, nodes: Iterator[Node], body: _Body) -> Node | None:
        """Fills a body with the nodes up to the marker that ends it, and returns that marker."""
        for node in nodes:
            if node.target is not host.ON_HOST:
                if node.target is not operator.getitem or operand(node).target is not host.ON_HOST:
                    body.items.append(node)
                continue
            op, inputs = _op_and_inputs(node)
            if op in (host.ELSE, host.END):
                body.outputs = inputs
                return node
            op, _, label = op.partition(":")
            step, marker = _HostCall(op, label or module_of(node) or op, inputs), node
            while op in (IF, LOOP) and _op_and_inputs(marker)[0] != host.END:
                step.bodies.append(inner := _Body(_results_of(marker)))
                marker = self._parse(nodes, inner) or marker
                body.items += self._hoisted(inner) + (self._invariant_products(inner) if op == LOOP else [])
            step.outputs = _results_of(marker)
            body.items.append(step)
        return None

    def _hoisted(self, body: _Body) -> list[_Item]:
        """Removes the steps that read a size from outside the body, since ops after the body may use that size too."""
        own = {name for name, _ in body.inputs} | {name for item in body.items for name in _writes(item)}
        sizes = [item for item in body.items if isinstance(item, _HostCall) and item.op == "size"]
        outer: list[_Item] = [
            item for item in sizes if item.inputs[0] in self._on_data and item.inputs[0].name not in own
        ]
        body.items = [item for item in body.items if item not in outer]
        return outer

    def _invariant_products(self, body: _Body) -> list[_Item]:
        """Removes the matrix products that every iteration of a loop repeats, with the views that they read."""
        changing = {name for name, _ in body.inputs} | {name for item in body.items for name in _writes(item)}
        invariant = set[Node]()
        for node in (item for item in body.items if isinstance(item, Node)):
            sources = [source for source in node.all_input_nodes if not is_constant(source)]
            is_outside = all(x in invariant or (x in self._on_data and x.name not in changing) for x in sources)
            is_safe = node.target in _PRODUCTS or getattr(node.target, "is_view", False)
            if is_outside and is_safe and _dimensions_in(node) <= _dimensions_of(map(value, sources)):
                invariant.add(node)
        moved = invariant.intersection(ancestors(node for node in invariant if node.target in _PRODUCTS))
        body.items = [item for item in body.items if item not in moved]
        return [*sorted(moved)]

    def code_for(self, body: _Body, known: frozenset[str], *, is_model: bool = False) -> HostCode:
        """Returns a body's host code. The dimensions in `known` have values when it starts."""
        inputs, known = self._definitions(body.inputs, known)
        stage_of, steps = self._schedule(body, known), list[HostStep]()
        last = 1 + max((stage for item, stage in stage_of.items() if isinstance(item, _HostCall)), default=-1)
        for stage in range(last + 1):
            own = [item for item in body.items if stage_of[item] == stage]
            nodes, after = (
                [item for item in own if isinstance(item, Node)],
                [x for x in own if isinstance(x, _HostCall)],
            )
            later = [item for item in body.items if stage_of[item] > stage]
            read = {node for item in (*after, *later) for node in self._reads(item)} | set(body.outputs)
            direct = [node for step in after for node in step.inputs] + (body.outputs if stage == last else [])
            outputs = [node for node in nodes if node in read] + [node for node in direct if node not in self._on_data]
            if is_model and stage == last and not (outputs or self.stages):
                outputs = body.outputs  # A program needs at least one function.
            if outputs or any(node.target is ASSERTION for node in nodes):
                steps.append(self._call(nodes, [*dict.fromkeys(outputs)]))
            for step in after:
                bodies = tuple(self.code_for(inner, known) for inner in step.bodies)
                results, known = self._definitions(step.outputs, known)
                steps.append(HostStep(step.op, step.label, tuple(x.name for x in step.inputs), results, (), bodies))
        return HostCode(inputs, tuple(steps), tuple(node.name for node in body.outputs))

    def _schedule(self, body: _Body, known: frozenset[str]) -> dict[_Item, int]:
        """Returns the stage that each op is in, or that each step follows."""
        ready, stage_of = dict.fromkeys(known, 0), dict[_Item, int]()
        for item in body.items:
            needs = {node.name for node in self._reads(item)} | self._dimensions_used(item)
            stage = stage_of[item] = max((ready.get(name, 0) for name in needs), default=0)
            found = _dimensions_of(x for _, x in item.outputs) if isinstance(item, _HostCall) else ()
            for name in (*_writes(item), *found):
                ready.setdefault(name, stage + isinstance(item, _HostCall))
        last = 1 + max((stage for item, stage in stage_of.items() if isinstance(item, _HostCall)), default=-1)
        needed: dict[_Item, int] = {}
        for item in reversed(body.items):
            if isinstance(item, Node) and item.target is not ASSERTION:
                stage_of[item] = needed.get(item, last)
            for node in self._reads(item):
                needed[node] = min(stage_of[item], needed.get(node, last))
        for item in body.items:
            if isinstance(item, Node) and item.target is operator.getitem:
                stage_of[item] = stage_of[operand(item)]
        return stage_of

    def _reads(self, item: _Item) -> Iterator[Node]:
        if isinstance(item, Node):
            yield from item.all_input_nodes
            return
        yield from item.inputs
        for body in item.bodies:
            yield from body.outputs
            yield from (node for inner in body.items for node in self._reads(inner))

    def _dimensions_used(self, item: _Item) -> set[str]:
        used = set[str]().union(
            *(self._dimensions_behind(node) for node in self._reads(item) if node not in self._on_data)
        )
        if isinstance(item, Node):
            return used | _dimensions_in(item)
        return used.union(*(self._dimensions_used(inner) for body in item.bodies for inner in body.items))

    @functools.cached_property
    def _dimensions_behind(self) -> Any:
        """Returns a function that gives the dimensions which a node that reads no tensor is computed from."""

        @functools.cache
        def behind(node: Node) -> set[str]:
            return set() if is_constant(node) else _dimensions_in(node).union(*map(behind, node.all_input_nodes))

        return behind

    def _definitions(
        self, tensors: Sequence[tuple[str, torch.Tensor]], known: frozenset[str]
    ) -> tuple[Definitions, frozenset[str]]:
        new = _dimensions_of(x for _, x in tensors) - known
        specs = [_spec(name, tensor) for name, tensor in tensors]
        sizes = dimensions.constraints(self._graph, self._symbols, known | new, new)
        names, shapes, dtypes = (tuple(getattr(spec, part) for spec in specs) for part in ("name", "shape", "dtype"))
        return Definitions(names, shapes, dtypes, sizes), known | new

    def _call(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> HostStep:
        """Makes a stage of these ops, and returns the step that calls it."""
        graph, own, inputs = Graph(), set(nodes), dict[str, Node]()
        end = graph.output(())

        def placeholder(name: str, tensor: Any) -> Node:
            with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
                inputs[name] = graph.placeholder(name)
            inputs[name].meta |= {"val": tensor, "constant": False}
            return inputs[name]

        @functools.cache
        def copied(node: Node) -> Node:
            if node in self._on_data and node not in own:
                return placeholder(node.name, value(node))
            for source in node.all_input_nodes:
                copied(source)
            with graph.inserting_before(next(iter(graph.nodes)) if node.op == "placeholder" else end):
                return graph.node_copy(node, copied)

        for node in nodes:
            copied(node)
        end.args = (tuple(map(copied, outputs)),)
        names, given = tuple(inputs), {str(size) for node in inputs.values() for size in shape(node)}
        lengths = sorted(set[str]().union(*map(_dimensions_in, graph.nodes)) - given)
        for name in lengths:
            with (like := value(next(iter(self._graph.nodes)))).fake_mode:  # type: ignore[attr-defined]
                placeholder(f"length_{name}", like.new_empty([self._symbols[name]], dtype=torch.int8))
        specs = tuple(_spec(name, value(node)) for name, node in inputs.items())
        results = tuple(_spec(node.name, value(node)) for node in outputs)
        self.stages[name := f"stage{len(self.stages)}"] = StageGraph(
            graph, Signature((), (), specs, Tree("tensor"), results)
        )
        return HostStep(CALL, name, names, Definitions(tuple(node.name for node in outputs)), tuple(lengths))


def _op_and_inputs(node: Node) -> tuple[str, list[Node]]:
    arguments: Any = node.args
    return arguments[0], list(arguments[1])


def _results_of(node: Node) -> list[tuple[str, torch.Tensor]]:
    """Returns a step's results, each with the name by which the graph reads it."""
    names = {user.args[1]: user.name for user in node.users}
    return [(names.get(n, f"{node.name}.{n}"), tensor) for n, tensor in enumerate(node.meta["val"] or ())]


def _writes(item: _Item) -> list[str]:
    return [item.name] if isinstance(item, Node) else [name for name, _ in item.outputs]


def _dimensions_in(node: Node) -> set[str]:
    results = node.meta.get("val")
    tensors = results if isinstance(results, tuple | list) else [results]
    written = (names_in(formula.text) for formula in formulas_in((node.args, node.kwargs)))
    return _dimensions_of(x for x in tensors if isinstance(x, torch.Tensor)).union(*written)


def _dimensions_of(tensors: Iterable[torch.Tensor]) -> set[str]:
    sizes: list[Any] = [size for tensor in tensors for size in tensor.shape if isinstance(size, torch.SymInt)]
    return {symbol.name for size in sizes for symbol in size.node.expr.free_symbols}


def _spec(name: str, tensor: torch.Tensor) -> TensorSpec:
    sizes = map(size_of, tensor.shape)
    return TensorSpec(
        name, tuple(size if isinstance(size, int) else size.text for size in sizes), name_of(tensor.dtype)
    )
