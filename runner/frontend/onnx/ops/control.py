"""Translates branches and loops.

What is known while tracing is settled then: a branch is chosen, and a short loop is unrolled. Otherwise each body is
traced once, and the host code runs it. See `runner.graph.host`.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from onnx import GraphProto, NodeProto, helper, numpy_helper
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from runner.core.interface.host_code import IF, LOOP
from runner.frontend.found_sizes import is_tracing, on_host
from runner.frontend.onnx.ops.table import op
from runner.frontend.onnx.schedule import separate_stored
from runner.frontend.onnx.sites import Site
from runner.frontend.onnx.values import OnnxSequence, OnnxSubgraph, OnnxValue, Untranslatable
from runner.graph.host import ELSE, END

Body: TypeAlias = Callable[..., list[OnnxValue]]
Shapes: TypeAlias = list[tuple[int, ...]]

MAX_UNROLLED = 64


@dataclass(frozen=True)
class _BranchRun:
    """Holds what a branch on data did in the run on real tensors."""

    is_true: bool
    shapes: Shapes
    has_both: bool
    """This is false if the other body fails on the example, or gives other ranks. Then it is not compiled."""


@dataclass(frozen=True)
class _LoopRun:
    """Holds what a loop did in the run on real tensors."""

    iterations: int
    reads_data: bool
    shapes: list[Shapes]
    """These are the shapes of its values before the first iteration, and after each."""


@op("If", folds=False)
def branch(condition: OnnxValue, *, then_branch: OnnxSubgraph, else_branch: OnnxSubgraph, site: Site) -> Sequence[Any]:
    bodies = {True: then_branch, False: else_branch}
    if condition.is_knowable:
        return bodies[bool(condition.assumed.item())]()
    if not is_tracing():
        results, others = bodies[is_true := bool(condition.tensor)](), None
        with contextlib.suppress(Untranslatable):
            others = None if site.note else bodies[not is_true]()
        has_both = others is not None and [len(x.shape) for x in others] == [len(x.shape) for x in results]
        site.remember(_BranchRun(is_true, [x.shape for x in results], has_both))
        return results
    run: _BranchRun = site.note
    if not run.has_both:
        site.found.assume(condition.tensor, run.is_true)
        return bodies[run.is_true]()
    on_host(IF, [condition.tensor])
    on_host(ELSE, firsts := [x.tensor for x in then_branch()])
    seconds = [x.tensor for x in else_branch()]
    like = [
        _like(
            a,
            site.within(n),
            example,
            [not statically_known_true(m == k) for m, k in zip(a.shape, b.shape, strict=True)],
        )
        for n, (a, b, example) in enumerate(zip(firsts, seconds, run.shapes, strict=True))
    ]
    return on_host(END, seconds, like)


@op("Loop", folds=False)
def loop(
    limit: OnnxValue | None, condition: OnnxValue | None, *values: OnnxValue, body: OnnxSubgraph, site: Site
) -> Any:
    """Keeps the values that the body only passes on out of the loop. Some exporters pass every weight that way."""
    pairs = zip(body.graph.input[2:], body.graph.output[1:], strict=False)
    copies = _copies_in(body.graph)
    kept = {n for n, (before, after) in enumerate(pairs) if copies.get(after.name, after.name) == before.name}

    def without_kept(items: Sequence[Any]) -> list[Any]:
        return [item for n, item in enumerate(items) if n not in kept]

    def with_kept(items: Sequence[Any]) -> list[Any]:
        rest = iter(items)
        return [*(value if n in kept else next(rest) for n, value in enumerate(values)), *rest]

    def iteration(number: OnnxValue, current: OnnxValue, *changing: OnnxValue) -> list[OnnxValue]:
        following, *results = body(number, current, *with_kept(changing))
        return [following if condition else _constant(True), *without_kept(results)]

    limit = limit or _constant(np.iinfo(np.int64).max)
    return with_kept(_repeat(limit, condition or _constant(True), without_kept(values), iteration, site))


def _copies_in(graph: GraphProto) -> dict[str, str]:
    """Maps each tensor that only copies another to that one. Paddle writes a copy as Unsqueeze, Add 0 and Squeeze."""
    producers, stored = {node.output[0]: node for node in graph.node}, separate_stored(graph)[1]

    def numbers(name: str) -> Any:
        return numpy_helper.to_array(stored[name]).tolist() if name in stored else name

    def axes(node: NodeProto) -> list[Any]:
        return [*map(numbers, node.input[1:]), *map(helper.get_attribute_value, node.attribute)]

    def source(node: NodeProto | None, op_type: str) -> NodeProto | None:
        return producers.get(node.input[0]) if node and node.op_type == op_type else None

    copies = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Identity"}
    for last in graph.node:
        first = source(addition := source(last, "Squeeze"), "Add")
        is_undone = first and first.op_type == "Unsqueeze" and axes(first) == axes(last)
        if first and addition and is_undone and numbers(addition.input[1]) in (0, [0]):
            copies[last.output[0]] = first.input[0]
    return copies


@op("Scan", folds=False)
def scan(
    *inputs: OnnxValue,
    body: OnnxSubgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
    opset: int,
    site: Site,
) -> list[Any]:
    if opset < 9:  # Every tensor then had a batch axis, and the first input held the sequences' lengths.
        if inputs[0]:
            raise Untranslatable("its lengths have no translation")
        settings: Any = {"body": body, "num_scan_inputs": num_scan_inputs, "scan_input_directions": directions}
        rows = zip(*(x.tensor.unbind() for x in inputs[1:]), strict=True)
        runs = (scan(*map(OnnxValue.of_tensor, row), **settings, opset=9, site=site) for row in rows)
        return [torch.stack([getattr(x, "tensor", x) for x in column]) for column in zip(*runs, strict=True)]
    states = inputs[:-num_scan_inputs]
    sequences = [x.tensor.movedim(_at(scan_input_axes, n), 0) for n, x in enumerate(inputs[-num_scan_inputs:])]
    sequences = [x.flip(0) if _at(scan_input_directions, n) else x for n, x in enumerate(sequences)]

    def iteration(number: OnnxValue, condition: OnnxValue, *values: OnnxValue) -> list[OnnxValue]:
        position = number.number()
        items = (x.index_select(0, number.tensor[None])[0] if position is None else x[position] for x in sequences)
        return [_constant(True), *body(*values, *map(OnnxValue.of_tensor, items))]

    results = _repeat(OnnxValue.of_items([sequences[0].shape[0]], []), _constant(True), states, iteration, site)
    stacked = (x.flip(0) if _at(scan_output_directions, n) else x for n, x in enumerate(results[len(states) :]))
    return [*results[: len(states)], *(x.movedim(0, _at(scan_output_axes, n)) for n, x in enumerate(stacked))]


def _repeat(limit: OnnxValue, condition: OnnxValue, values: Sequence[OnnxValue], body: Body, site: Site) -> Any:
    """Returns a loop's last values, and then the stacked outputs of its iterations."""
    run: _LoopRun | None = site.note
    is_static = limit.is_knowable and not limit.varies and limit.known.dtype != object
    has_sequences = any(isinstance(x, OnnxSequence) for x in values)
    is_unrolled = not run or has_sequences or (is_static and not run.reads_data and 0 < run.iterations <= MAX_UNROLLED)
    if is_tracing() and not is_unrolled:
        return _on_host(limit, condition, values, body, site)
    rows, shapes, reads_data = list[list[OnnxValue]](), [[x.shape for x in values]], not (is_static or has_sequences)
    # A loop that builds a sequence is always unrolled, which fixes its number of iterations.
    count = int(limit.assumed.item() if is_static or has_sequences else limit.tensor)
    for number in itertools.count():
        reads_data |= not has_sequences and (not condition.is_knowable or condition.varies)
        if number >= count or not (condition.tensor if reads_data else condition.assumed).item():
            break
        condition, *results = body(_constant(number), _constant(True), *values)
        values = results[: len(values)]
        rows.append(results[len(values) :])
        shapes.append([x.shape for x in values])
    site.remember(_LoopRun(len(rows), reads_data, shapes))
    columns = zip(*rows or [body(_constant(0), _constant(True), *values)[1 + len(values) :]], strict=True)
    return [*values, *(torch.stack([x.tensor for x in column])[: len(rows)] for column in columns)]


def _on_host(limit: OnnxValue, condition: OnnxValue, values: Sequence[OnnxValue], body: Body, site: Site) -> Any:
    """Traces the body once. An axis that changed in the run on real tensors gets a size of its own."""
    run: _LoopRun = site.note
    firsts, history = [x.tensor for x in values], list(zip(*run.shapes, strict=True))
    if any(len({len(shape) for shape in own}) > 1 for own in history):
        raise Untranslatable("the rank of one of its values changes")
    changes = [[len(set(sizes)) > 1 for sizes in zip(*own, strict=True)] for own in history]

    def like_values(when: str, position: int) -> list[Tensor]:
        return [_like(x, site.within(when, n), history[n][position], changes[n]) for n, x in enumerate(firsts)]

    inputs = [torch.empty((), dtype=torch.int64), *like_values("within", min(1, run.iterations))]
    number, *current = map(OnnxValue.of_tensor, on_host(LOOP, [limit.tensor, condition.tensor, *firsts], inputs))
    following, *results = body(number, _constant(True), *current)
    rows = [x.tensor for x in results[len(firsts) :]]
    never_stops = all(x.literal is not None and x.literal.item() for x in (condition, following))
    if never_stops and limit.is_knowable and not limit.varies:
        count = torch.sym_max(limit.known.item(), 0)
    else:
        count = site.within("count").size(run.iterations) if rows else 0
    like = [*like_values("after", -1), *(x.new_empty((count, *x.shape)) for x in rows)]
    return on_host(END, [x.tensor for x in (following, *results)], like)


def _like(x: Tensor, site: Site, example: Sequence[int], is_found: Sequence[bool]) -> Tensor:
    """Returns a tensor like `x`, but with a size from data along some axes."""
    return x.new_empty(
        [site.within(axis).size(example[axis]) if own else x.shape[axis] for axis, own in enumerate(is_found)]
    )


def _constant(number: int) -> OnnxValue:
    return OnnxValue.of_array(np.array(number))


def _at(settings: Sequence[int], position: int) -> int:
    return settings[position] if settings else 0
