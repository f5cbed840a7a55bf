"""Replaces a model's random ops by a seeded generator that is written in ordinary ONNX ops.

The compiled model and its reference then draw the same numbers, so they can be compared. Each number is a hash of its
position, of its node, and of a key. The key is the model's state, and each call advances it. The hash is a polynomial
of degree 8 modulo a prime, so it needs only the integer arithmetic that every opset has.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from runner.core.interface.arrays import Array
from runner.frontend.onnx.file import upgraded
from runner.frontend.onnx.interpreter import opsets_of
from runner.frontend.onnx.schedule import all_nodes, subgraphs

KEY = "state.noise"

_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli")
_PRIME = 2**31 - 1
# These digits of pi and e only have to be large and unrelated.
_MULTIPLIER, _INCREMENT = 1_415_926_535, 718_281_828
_LEVELS = 2**23
_OPSET_WITH_RANGE, _OPSET_WITH_CAST_LIKE = 11, 15


def is_drawn_by(model: ModelProto) -> bool:
    return any(node.op_type in _RANDOM and not node.domain for node in all_nodes(model.graph.node))


def first_key(seed: int) -> Array:
    return np.array([seed * _MULTIPLIER % _PRIME], np.int64)


def seeded(model: ModelProto) -> ModelProto:
    """Returns the model with the key as its last input, and the next call's key as its last output."""
    model = upgraded(model, _OPSET_WITH_RANGE)
    generator = _Generator(opsets_of(model.opset_import)[""])
    generator.replace_in(model.graph, [KEY])
    following = generator.modulo(generator.add("Add", KEY, generator.constant(1)))
    model.graph.node.extend(generator.nodes)
    for values, name in ((model.graph.input, KEY), (model.graph.output, following)):
        values.append(helper.make_tensor_value_info(name, TensorProto.INT64, [1]))
    return model


class _Generator:
    def __init__(self, opset: int) -> None:
        self.nodes: list[NodeProto] = []
        self._opset, self._numbers = opset, itertools.count()

    def replace_in(self, graph: GraphProto, counters: Sequence[str]) -> None:
        """The noise depends on the `counters`, which are the key and the iteration number of each enclosing loop."""
        nodes = []
        for node in graph.node:
            for inner in subgraphs(node) if node.op_type in ("If", "Loop") else ():
                self.replace_in(inner, [*counters, *(item.name for item in inner.input[:1])])
            if node.op_type in _RANDOM and not node.domain:
                self._draw(node, counters)
                self.nodes[-1].output[0], self.nodes[-1].name = node.output[0], node.name
            nodes += self.nodes or [NodeProto.FromString(node.SerializeToString())]
            self.nodes = []
        del graph.node[:]
        graph.node.extend(nodes)

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, [f"{KEY}.{next(self._numbers)}"], **attributes))
        return str(self.nodes[-1].output[0])

    def constant(self, numbers: float | list[int]) -> str:
        array = np.array(numbers, np.float32 if isinstance(numbers, float) else np.int64)
        return self.add("Constant", value=numpy_helper.from_array(array))

    def modulo(self, x: str, divisor: int = _PRIME) -> str:
        return self.add("Mod", x, self.constant(divisor))

    def _draw(self, node: NodeProto, counters: Sequence[str]) -> None:
        given = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        shape = self.add("Shape", node.input[0]) if node.input else self.constant(given["shape"])
        count = self.add("Size", node.input[0]) if node.input else self.constant(math.prod(given["shape"]))
        positions = self.add("Range", self.constant(0), count, self.constant(1))

        def uniform(low: float, high: float) -> str:
            stream = (next(self._numbers) + int(given.get("seed", 0)) * _INCREMENT) % _PRIME
            levels = self.add(
                "Cast", self.modulo(self._hash(positions, counters, stream), _LEVELS), to=TensorProto.FLOAT
            )
            return self._affine(self._affine(levels, 1 / _LEVELS, 0.5 / _LEVELS), high - low, low)

        if "Normal" in node.op_type:  # This is the Box-Muller transform.
            radius = self.add("Sqrt", self._affine(self.add("Log", uniform(0.0, 1.0)), -2.0, 0.0))
            normal = self.add("Mul", radius, self.add("Cos", uniform(-math.pi, math.pi)))
            values = self._affine(normal, given.get("scale", 1.0), given.get("mean", 0.0))
        else:
            values = uniform(given.get("low", 0.0), given.get("high", 1.0))
        values = self.add("Reshape", values, shape)
        if node.op_type == "Bernoulli":
            values = self.add("Less", values, self.add("Cast", node.input[0], to=TensorProto.FLOAT))
        if node.input and "dtype" not in given and self._opset >= _OPSET_WITH_CAST_LIKE:
            self.add("CastLike", values, node.input[0])
        else:
            self.add("Cast", values, to=given.get("dtype", TensorProto.FLOAT))

    def _hash(self, positions: str, counters: Sequence[str], stream: int) -> str:
        multiplier, increment, key = map(self.constant, (_MULTIPLIER, _INCREMENT, stream))
        for counter in counters:
            key = self._mixed(self._mixed(self._mixed(key, multiplier, counter), None, increment), None, counter)
        other = self._mixed(key, None, multiplier)
        x = self._mixed(self.modulo(positions), multiplier, key)
        for addend in (other, key, increment):
            x = self._mixed(x, None, addend)
        return x

    def _mixed(self, x: str, factor: str | None, addend: str) -> str:
        """Returns x * factor + addend modulo the prime. With no factor, x is squared."""
        return self.modulo(self.add("Add", self.add("Mul", x, factor or x), addend))

    def _affine(self, x: str, factor: float, addend: float) -> str:
        x = x if factor == 1 else self.add("Mul", x, self.constant(factor))
        return self.add("Add", x, self.constant(addend)) if addend else x
