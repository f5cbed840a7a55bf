"""Runs ONNX nodes with PyTorch ops. Tracing this interpreter with torch.export translates the model."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from onnx import AttributeProto, GraphProto, NodeProto, OperatorSetIdProto, helper, numpy_helper

from runner.core.interface.arrays import Array
from runner.errors import ModelError, summarize, warn
from runner.frontend.found_sizes import is_tracing
from runner.frontend.onnx import folding, functions, single_op, unsigned
from runner.frontend.onnx.ops import TABLE
from runner.frontend.onnx.schedule import ScheduledNode, schedule, subgraphs
from runner.frontend.onnx.sites import Site
from runner.frontend.onnx.values import OnnxSubgraph, OnnxValue, Untranslatable
from runner.graph.nodes import attributed_to


class NodeFailure(Untranslatable):
    """Reports a failure whose message already names the node."""


@dataclass(frozen=True)
class ValueScope:
    values: ChainMap[str, OnnxValue]
    opsets: Mapping[str, int]
    site: Site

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
            for name, value in () if is_tracing() else zip(node.output, results, strict=False):
                if value.may_be_sizes:  # Only the trace can tell which of these it has to read.
                    numbers = value.tensor if value.literal is None else value.literal
                    self.site.within(name, "numbers").remember(numbers.reshape(-1).tolist())
        except (NodeFailure, ModelError):
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, Untranslatable) else summarize(error)
            raise NodeFailure(f"{describe(node)} ({cause})") from error
        for name in step.last_reads:
            self.values.maps[0].pop(name, None)

    def call(self, graph: GraphProto, site: Site, *inputs: OnnxValue) -> list[OnnxValue]:
        """Runs a subgraph, which can read the values of the enclosing scopes."""
        own = {item.name: OnnxValue.of_array(numpy_helper.to_array(item)) for item in graph.initializer}
        for item, value in zip(graph.input, inputs, strict=False):
            read = functools.partial(read_sizes, value, site.within(item.name, "numbers"))
            own[item.name] = (
                replace(value, read=read) if value.may_be_sizes and not (value.is_knowable or value.read) else value
            )
        outputs = [item.name for item in graph.output]
        return ValueScope(self.values.new_child(own), self.opsets, site).run(schedule(graph.node, outputs), outputs)

    def _evaluate(self, node: NodeProto, inputs: list[OnnxValue | None]) -> list[OnnxValue]:
        """Translates a node, or else hands it to IREE's importer. Tracing goes the way that the first run went."""
        route = self._site_of(node).within("imported")
        if route.note:
            return single_op.call(node, inputs, self.opsets)
        try:
            return self._translate(node, inputs)
        except Untranslatable as cause:
            if is_tracing() or any(subgraphs(node)):
                raise
            try:
                results = single_op.call(node, inputs, self.opsets)
            except (Untranslatable, RuntimeError):
                raise cause from None
            route.remember(True)
            warn(f"tankrun cannot translate {describe(node)} ({cause}). That op alone goes through IREE's importer.")
            return results

    def _translate(self, node: NodeProto, inputs: list[OnnxValue | None]) -> list[OnnxValue]:
        op, site = TABLE.get(f"{node.domain}.{node.op_type}" if node.domain else node.op_type), self._site_of(node)
        if op is None:
            return self._expand(node, inputs)
        given = [value for value in inputs if value]
        if op.folds and all(value.literal is not None for value in given):
            folded = self._fold(node, inputs, lambda value: value.assumed)
            if folded and all(value.is_plain_literal for value in folded):
                return folded
        attributes = {item.name: self._decode(item, site) for item in node.attribute}
        context: dict[str, Any] = {"opset": self.opsets.get("", 0), "outputs": len(node.output), "site": site}
        translation = functools.partial(op.call, attributes=attributes, **context)
        results = unsigned.call(translation, node, inputs, self.opsets.get(node.domain, 0))
        is_knowable = op.folds and all(value.is_knowable for value in given) and not _compares_floats(given, results)
        varies = any(value.varies for value in given)
        for n, result in enumerate(results):
            if result.literal is None and not (result.resolve or result.read):
                read = functools.partial(self._read, node, inputs, n, result) if result.may_be_sizes else None
                resolve = functools.partial(self._resolve, node, inputs, n, read) if is_knowable else None
                results[n] = replace(result, resolve=resolve, read=read, varies=varies)
        return results

    def _site_of(self, node: NodeProto) -> Site:
        return self.site.within(next(filter(None, node.output)))

    def _fold(
        self, node: NodeProto, inputs: Sequence[OnnxValue | None], numbers: Callable[[OnnxValue], Array]
    ) -> list[OnnxValue] | None:
        first = inputs[node.op_type == "Where"] if inputs else None
        arrays = [numbers(value) if value else None for value in inputs]
        return folding.fold(node, arrays, first.dtype if first else torch.int64, self.opsets)

    def _resolve(
        self, node: NodeProto, inputs: Sequence[OnnxValue | None], position: int, read: Callable[[], Array] | None
    ) -> Array:
        """Folds a node. If no formula gives its result from dynamic sizes, it is read, or else they are fixed."""
        results = self._fold(node, inputs, lambda value: value.assumed)
        if results is None and read:
            return read()
        results = results or self._fold(node, inputs, lambda value: folding.at_the_example(value.assumed, value.dtype))
        if results is None:
            raise Untranslatable(f"it needs the result of {describe(node)} while tracing")
        return results[position].assumed

    def _read(self, node: NodeProto, inputs: Sequence[OnnxValue | None], position: int, result: OnnxValue) -> Array:
        """Reads a node's integers from its inputs if it only moves or adds them, so that fewer sizes are unknown."""
        are_sizes = all(value.may_be_sizes for value in inputs if value)
        if are_sizes and folding.keeps_sizes(node) and (results := self._fold(node, inputs, lambda value: value.known)):
            return results[position].assumed
        return read_sizes(result, self.site.within(node.output[position], "numbers"))

    def _expand(self, node: NodeProto, inputs: list[OnnxValue | None]) -> list[OnnxValue]:
        function = functions.body_of(node, inputs, self.opsets)
        if function is None:
            raise Untranslatable("an unknown op")
        own = {name: value for name, value in zip(function.input, inputs, strict=False) if value}
        for inner in function.node:
            inner.input[:] = ["" if name in function.input and name not in own else name for name in inner.input]
        wanted = [inner for inner, outer in zip(function.output, node.output, strict=False) if outer]
        scope = ValueScope(ChainMap(own), {**self.opsets, **opsets_of(function.opset_import)}, self._site_of(node))
        try:
            results = iter(scope.run(schedule(function.node, wanted), wanted))
        except NodeFailure as failure:
            raise Untranslatable(f"its definition uses {failure}") from failure
        return [next(results) if name else OnnxValue.of_array(np.zeros(0)) for name in node.output]

    def _decode(self, attribute: AttributeProto, site: Site) -> Any:
        value = helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.STRING:
                return value.decode()
            case AttributeProto.STRINGS:
                return [item.decode() for item in value]
            case AttributeProto.TENSOR:
                return numpy_helper.to_array(value)
            case AttributeProto.GRAPH:
                return OnnxSubgraph(value, functools.partial(self.call, value, site.within(attribute.name)))
        return value


def opsets_of(imports: Sequence[OperatorSetIdProto]) -> dict[str, int]:
    return {"" if item.domain == "ai.onnx" else item.domain: item.version for item in imports}


def describe(node: NodeProto) -> str:
    return f"{node.op_type} `{node.name}`" if node.name else node.op_type


def _compares_floats(inputs: Sequence[OnnxValue], results: Sequence[OnnxValue]) -> bool:
    """Returns whether a node makes booleans from traced floats. Those are data, so a branch must not fix them."""
    reads_floats = any(value.literal is None and value.dtype.is_floating_point for value in inputs)
    return reads_floats and results[0].dtype == torch.bool


def read_sizes(value: OnnxValue, site: Site) -> Array:
    """Returns a tensor's few integers as sizes that depend on data."""
    flat = value.tensor.reshape(-1)
    examples = site.note or [0] * len(flat)
    sizes = [site.within(n).number(flat[n], example) for n, example in enumerate(examples)]
    return OnnxValue.of_items(sizes, value.shape, value.dtype).assumed
