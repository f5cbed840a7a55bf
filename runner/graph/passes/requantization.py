"""Keeps activations in 8 bits between int8 layers. None of these rewrites changes how a value is rounded.

The layers come here as a `Quantize` and an op that reads its codes. Pooling and residual additions are made to read
those codes too, and a `Quantize` with fixed qparams then moves into the kernel that computes its input.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from torch.fx import Graph, Node

from runner.graph import edit
from runner.graph.edit import emit
from runner.graph.nodes import aten, is_constant, operand, shape, sole_user
from runner.graph.ops.codes import CODES_PER_WORD, CodeLayout
from runner.graph.ops.epilogue import Operand
from runner.graph.ops.pooling import MaxPool
from runner.graph.ops.quantized import Dequantize, Quantize, QuantizedMaxPool, QuantizedOp
from runner.graph.ops.window import CHANNELS_LAST
from runner.graph.passes.views import before_reshapes


def fuse(graph: Graph) -> None:
    _share_codes(graph)
    rules = [
        (MaxPool, _pool_codes),
        (QuantizedOp, _read_operands_as_codes),
        (Quantize, _move_into_producer),
        (Quantize, _read_planes),
    ]
    for kind, rule in rules:
        for node in [node for node in graph.nodes if isinstance(node.target, kind)]:
            edit.replace(node, rule)
        edit.prune(graph)


def _share_codes(graph: Graph) -> None:
    """Quantizes each tensor once, with the widest border that any of its readers needs."""
    alike: dict[object, list[tuple[Node, Quantize]]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(op := node.target, Quantize):
            alike[before_reshapes(operand(node)), node.args[1:], replace(op.result, border=(0, 0))].append((node, op))
    for group in alike.values():
        vertical, horizontal = map(max, zip(*(op.result.border for _, op in group), strict=True))
        first, op = group[0]
        layout = replace(op.result, border=(vertical, horizontal))
        with graph.inserting_before(first):
            shared = edit.with_origin(emit(replace(op, result=layout), *first.args), first)
        for node, _ in group:
            for reader in node.replace_all_uses_with(shared):
                assert isinstance(reader.target, QuantizedOp)
                reader.target = replace(reader.target, source=layout)
    edit.prune(graph)


def _dequantized(node: Node) -> tuple[Node, CodeLayout] | None:
    """Returns the codes that the node only dequantizes, and their layout."""
    op = (source := before_reshapes(node)).target
    return (operand(source), op.source) if isinstance(op, Dequantize) and not op.epilogue.steps else None


def _pool_codes(node: Node) -> Node | None:
    pool = node.target
    assert isinstance(pool, MaxPool)
    if not (found := _dequantized(operand(node))) or pool.window.dilation != (1, 1):
        return None
    codes, layout = found
    is_same_shape = (layout.image, layout.channels) == (pool.window.image, pool.channels)
    return emit(QuantizedMaxPool(layout, pool.window), codes) if is_same_shape else None


def _read_operands_as_codes(node: Node) -> None:
    op = node.target
    assert isinstance(op, QuantizedOp)
    operands, columns = list(op.epilogue.operands), op.shape[-1]
    first = len(node.args) - len(operands)
    for n, own in enumerate(operands):
        found = _dequantized(operand(node, first + n))
        if found and found[1].channels == columns and own == Operand(op.size, columns, True):
            node.update_arg(first + n, found[0])
            operands[n] = replace(own, codes=found[1])
    node.target = replace(op, epilogue=replace(op.epilogue, operands=tuple(operands)))


def _move_into_producer(node: Node) -> Node | None:
    quantize = node.target
    assert isinstance(quantize, Quantize)
    producer, layout = operand(node), quantize.result
    while sole_user(producer) and producer is not before_reshapes(producer):
        producer = operand(producer)
    op = producer.target
    if quantize.is_smoothed or not (quantize.has_qparams and isinstance(op, QuantizedOp) and sole_user(producer)):
        return None
    if op.shape[-1] != layout.channels or op.source.batch != layout.batch or not _carries_nan(producer):
        return None
    return edit.with_origin(emit(replace(op, result=layout), *producer.args, operand(node, 1)), producer)


def _read_planes(node: Node) -> Node | None:
    """Lets a `Quantize` read a channels-first photograph in place, which saves transposing it."""
    op, x = node.target, before_reshapes(operand(node))
    assert isinstance(op, Quantize)
    is_transposed = x.target is aten.permute.default and x.args[1] == list(CHANNELS_LAST)
    if not is_transposed or shape(x) != op.result.values_shape or op.result.channels > CODES_PER_WORD:
        return None
    return emit(replace(op, is_planar=True), operand(x), *node.args[1:])


def _carries_nan(node: Node) -> bool:
    """Returns whether an image of the op's values is not finite only if an image of codes that it reads is marked so.

    Codes cannot hold NaN, so a kernel that writes them passes on the NaN in the scales of the codes that it reads.
    """
    coded, floats = _inputs(node)

    def adds_no_nan(other: Node) -> bool:
        """A residual branch in float32 adds none if it comes from the same codes as the main branch."""
        own_coded, own_floats = _inputs(other)
        return _is_finite(other) and not own_floats and _nan_origins(own_coded) <= _nan_origins(coded)

    return _is_finite(node) and all(map(adds_no_nan, floats))


def _is_finite(node: Node) -> bool:
    """Returns whether the node reads codes, keeps their images apart, and divides by nothing that could be zero."""
    if not isinstance(op := node.target, QuantizedOp):
        return False
    divisors = [step.arguments[1] for step in op.epilogue.steps if step.function == "div"]
    is_aligned = all(own.codes.batch == op.source.batch for own in op.epilogue.operands if own.codes)
    return is_aligned and all(isinstance(divisor, float) and divisor != 0 for divisor in divisors)


def _inputs(node: Node) -> tuple[list[Node], list[Node]]:
    """Returns the codes that a node reads, and the float32 activations."""
    sources = [before_reshapes(source) for source in node.all_input_nodes if not is_constant(source)]
    coded = [source for source in sources if getattr(source.target, "result", None)]
    return coded, [source for source in sources if source not in coded]


def _nan_origins(coded: list[Node]) -> set[Node]:
    """Returns the `Quantize` nodes whose marks reach these codes."""
    origins, seen = set(), set(coded)
    pending = list(coded)
    while pending:
        if isinstance((node := pending.pop()).target, Quantize):
            origins.add(node)
        else:
            pending += (new := set(_inputs(node)[0]) - seen)
            seen |= new
    return origins
