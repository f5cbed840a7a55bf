"""Wraps an ONNX graph in an `nn.Module` that torch.export can trace."""

from __future__ import annotations

import functools
import math
import re
from collections import ChainMap
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from onnx import ModelProto, TensorProto, numpy_helper
from torch import Tensor

from runner.core.interface.arrays import Array, to_numpy, to_torch
from runner.core.interface.host_code import CUT_POINT
from runner.frontend.found_sizes import is_tracing, on_host
from runner.frontend.onnx.interpreter import ValueScope, opsets_of, read_sizes
from runner.frontend.onnx.schedule import ScheduledNode, schedule, separate_stored
from runner.frontend.onnx.sites import Site
from runner.frontend.onnx.values import FOUR_BIT, MAX_LITERAL, OnnxValue, named_dtype, torch_dtype

_TAKE_WEIGHTS = ("Add", "BatchNormalization", "Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu")


class _NodeModule(torch.nn.Module):
    """Runs one node. Each node is a module so that a message about a traced op can name the node that it came from."""

    def __init__(self, step: ScheduledNode) -> None:
        super().__init__()
        self.step, self.training = step, False

    def forward(self, scope: ValueScope) -> None:
        scope.execute(self.step)


class OnnxModule(torch.nn.Module):
    """Runs the graph on inputs given by name. Weights are buffers, so that new weights trace to the same graph."""

    def __init__(
        self, model: ModelProto, example: Mapping[str, Array], *, is_dynamic: bool = False, free: Container[str] = ()
    ) -> None:
        super().__init__()
        self.training = False
        self.site, self._is_dynamic = Site(), is_dynamic
        self.free = free
        """These inputs are data, however few elements they have in the example."""
        self.fixed: set[str] = set()
        """Names the inputs whose example values the calls so far have built into the translation."""
        self.cut_points: tuple[str, ...] = ()
        """A trace has a cut point at each of these tensors. See `cut_points`."""

        for array in example.values():
            named_dtype(array.dtype.name)  # This raises for a dtype that has no translation.
        self._example, self._opsets = example, opsets_of(model.opset_import)
        self._outputs = [item.name for item in model.graph.output]
        self._literals: dict[str, Array] = {}
        self._weights: dict[str, tuple[torch.dtype, Array]] = {}
        nodes, stored = separate_stored(model.graph)
        self.steps = steps = schedule(nodes, self._outputs)
        for step in steps:
            name = re.sub(r"\W+", "_", step.node.name or f"{step.node.op_type}_{step.node.output[0]}").strip("_")
            while not name or hasattr(self, name):
                name += "_"
            self.add_module(name, _NodeModule(step))

        read = {name for step in steps for name in step.last_reads} | {*self._outputs}
        learned = {name for node in nodes if node.op_type in _TAKE_WEIGHTS for name in node.input}
        for name, proto in stored.items():
            if name in read and name not in example:
                array = numpy_helper.to_array(proto)
                if _is_literal(proto, name in learned):
                    self._literals[name] = array
                else:
                    dtype = torch_dtype(proto.data_type)
                    weight = to_torch(array.astype(np.int8) if dtype in FOUR_BIT else array.copy())
                    self.register_buffer(f"_weight{len(self._weights)}", weight)
                    self._weights[name] = dtype, to_numpy(weight)

    def forward(self, /, **inputs: Tensor) -> Any:
        scope = self.scope_for(inputs)
        for step, node in zip(self.steps, self.children(), strict=True):
            node(scope)
            for name in (name for name in step.node.output if name in self.cut_points and is_tracing()):
                tensors = [scope.values[name].tensor]
                scope.values[name] = OnnxValue.of_tensor(on_host(f"{CUT_POINT}:{name}", tensors, tensors)[0])
        results = [scope.values[name].tensor for name in self._outputs]
        return results[0] if len(results) == 1 else tuple(results)

    def scope_for(self, inputs: Mapping[str, Tensor]) -> ValueScope:
        """Returns the values that the first node starts from."""
        values = {name: OnnxValue.of_array(array) for name, array in self._literals.items()}
        for position, (name, (dtype, array)) in enumerate(self._weights.items()):
            resolve = array.copy if array.size <= MAX_LITERAL else None
            values[name] = OnnxValue(dtype, getattr(self, f"_weight{position}"), resolve=resolve, stored=array)
        for name, array in self._example.items():
            may_be_fixed = array.ndim <= 1 and array.size <= MAX_LITERAL and name not in self.free
            resolve_input = functools.partial(self._fix, name) if may_be_fixed else None
            value = OnnxValue.of_tensor(inputs[name], resolve_input)
            read = (
                functools.partial(read_sizes, value, self.site.within(name, "numbers")) if value.may_be_sizes else None
            )
            values[name] = replace(value, read=read, varies=self._is_dynamic and may_be_fixed)
        return ValueScope(ChainMap(values), self._opsets, self.site)

    def _fix(self, name: str) -> Array:
        self.fixed.add(name)
        return self._example[name]


def _is_literal(tensor: TensorProto, may_be_learned: bool) -> bool:
    """Guesses whether a tensor was a literal in the model's code and not a weight. A wrong guess costs a recompile."""
    size = math.prod(tensor.dims)
    if torch_dtype(tensor.data_type).is_floating_point:
        return not tensor.dims or not size or (size == 1 and not may_be_learned)
    return size <= MAX_LITERAL and tensor.data_type not in (TensorProto.INT8, TensorProto.UINT8)
