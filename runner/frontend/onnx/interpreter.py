"""Runs ONNX nodes with PyTorch ops. Tracing this interpreter with torch.export translates the model."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from onnx import AttributeProto, GraphProto, NodeProto, OperatorSetIdProto, helper, numpy_helper

from runner.core.interface.arrays import Array
from runner.errors import ModelError, summarize
from runner.frontend.onnx import functions
from runner.frontend.onnx.folding import fold
from runner.frontend.onnx.ops import TABLE
from runner.frontend.onnx.schedule import ScheduledNode, schedule
from runner.frontend.onnx.values import MAX_LITERAL, OnnxValue, Untranslatable
from runner.graph.nodes import attributed_to


class NodeFailure(Untranslatable):
    """Reports a failure whose message already names the node."""


@dataclass(frozen=True)
class ValueScope:
    values: ChainMap[str, OnnxValue]
    opsets: Mapping[str, int]

    def run(self, steps: Sequence[ScheduledNode], outputs: Sequence[str]) -> list[OnnxValue]:
        for step in steps:
            self.execute(step)
        return [self.values[name] for name in outputs]

    def execute(self, step: ScheduledNode) -> None:
        node = step.node
        try:
            with attributed_to(node.name, node.input, node.output):
                results = self._evaluate(node, [self.values[name] if name else None for name in node.input])
            self.values.update(zip(node.output, results, strict=False))
        except (NodeFailure, ModelError):
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, Untranslatable) else summarize(error)
            raise NodeFailure(f"{describe(node)} ({cause})") from error
        for name in step.last_reads:
            self.values.maps[0].pop(name, None)

    def call(self, graph: GraphProto, *inputs: OnnxValue) -> list[OnnxValue]:
        """Runs a subgraph, which can read the values of the enclosing scopes."""
        own = {item.name: OnnxValue.of_array(numpy_helper.to_array(item)) for item in graph.initializer}
        own |= {item.name: value for item, value in zip(graph.input, inputs, strict=False)}
        outputs = [item.name for item in graph.output]
        return ValueScope(self.values.new_child(own), self.opsets).run(schedule(graph.node, outputs), outputs)

    def _evaluate(self, node: NodeProto, inputs: list[OnnxValue | None]) -> list[OnnxValue]:
        op = TABLE.get(f"{node.domain}.{node.op_type}" if node.domain else node.op_type)
        if op is None:
            return self._expand(node, inputs)
        given = [value for value in inputs if value]
        if op.folds and all(value.literal is not None for value in given):
            folded = fold(node, inputs, self.opsets)
            if folded and all(value.known.size <= MAX_LITERAL for value in folded):
                return folded
        attributes = {item.name: self._decode(item) for item in node.attribute}
        results = op.call(inputs, attributes, opset=self.opsets.get("", 0), outputs=len(node.output))
        if op.folds and all(value.is_knowable for value in given) and not _compares_floats(given, results):
            resolve = functools.partial(_resolve, node, inputs, self.opsets)
            return [replace(value, resolve=functools.partial(resolve, n)) for n, value in enumerate(results)]
        return results

    def _expand(self, node: NodeProto, inputs: list[OnnxValue | None]) -> list[OnnxValue]:
        function = functions.body_of(node, inputs, self.opsets)
        if function is None:
            raise Untranslatable("an unknown op")
        own = {name: value for name, value in zip(function.input, inputs, strict=False) if value}
        for inner in function.node:
            inner.input[:] = ["" if name in function.input and name not in own else name for name in inner.input]
        wanted = [inner for inner, outer in zip(function.output, node.output, strict=False) if outer]
        scope = ValueScope(ChainMap(own), {**self.opsets, **opsets_of(function.opset_import)})
        try:
            results = iter(scope.run(schedule(function.node, wanted), wanted))
        except NodeFailure as failure:
            raise Untranslatable(f"its definition uses {failure}") from failure
        return [next(results) if name else OnnxValue.of_array(np.zeros(0)) for name in node.output]

    def _decode(self, attribute: AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.STRING:
                return value.decode()
            case AttributeProto.STRINGS:
                return [item.decode() for item in value]
            case AttributeProto.TENSOR:
                return numpy_helper.to_array(value)
            case AttributeProto.GRAPH:
                return functools.partial(self.call, value)
        return value


def opsets_of(imports: Sequence[OperatorSetIdProto]) -> dict[str, int]:
    return {"" if item.domain == "ai.onnx" else item.domain: item.version for item in imports}


def describe(node: NodeProto) -> str:
    return f"{node.op_type} `{node.name}`" if node.name else node.op_type


def _compares_floats(inputs: Sequence[OnnxValue], results: Sequence[OnnxValue]) -> bool:
    """Returns whether a node makes booleans from traced floats. Those are data, so a branch must not fix them."""
    reads_floats = any(value.literal is None and value.dtype.is_floating_point for value in inputs)
    return reads_floats and results[0].dtype == torch.bool


def _resolve(node: NodeProto, inputs: Sequence[OnnxValue | None], opsets: Mapping[str, int], position: int) -> Array:
    if (results := fold(node, inputs, opsets)) is None:
        raise Untranslatable(f"it needs the result of {describe(node)} on a dynamic size")
    return results[position].known
