"""Fits and simulates the layers of a model that is one graph."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from runner.core.interface.arrays import Array, Run, to_numpy
from runner.graph.evaluate import Evaluator, evaluate, outputs_of
from runner.graph.linking import formula_of
from runner.graph.nodes import arguments, aten, is_constant, is_tensor, operand, shape
from runner.graph.passes.decompose import Decomposed
from runner.graph.passes.integer_layers import is_depthwise
from runner.graph.quantization import scheme
from runner.graph.quantization.block_scheme import mixed
from runner.graph.quantization.scheme import DataType, LayerScheme
from runner.graph.sizes import fixed
from runner.tuning.precision.fitting import Fitter, LayerWeights
from runner.tuning.precision.layers import Effects, LayerGroup, Layers, Plan
from runner.tuning.precision.samples import SampleCall
from runner.tuning.precision.scoring import Scorer

# The settings of a group are chosen on about this many rows, or this many elements of images.
_ROWS, _ELEMENTS = 1024, 2**20
_FEWEST_IMAGES = 4
# More principal components lower the error. They should add about this many numbers to the quantization file.
_COMPONENT_NUMBERS, _FEWEST_COMPONENTS, _MOST_COMPONENTS = 2**20, 8, 64


class ForwardLayers(Layers):
    def __init__(
        self,
        source: Decomposed,
        data_types: Sequence[DataType],
        scorer: Scorer,
        fitted: Sequence[SampleCall],
        probed: Sequence[SampleCall],
        *,
        limits_pairs: bool,
    ) -> None:
        """Settings are fitted to the `fitted` calls, and each group's effect is measured on the `probed` ones."""
        self._source = scheme.prepared(source)
        super().__init__([self._source], data_types)
        self._scorer, self._fitted, self._probed, self._limits_pairs = scorer, fitted, probed, limits_pairs
        self._int8: dict[str, LayerScheme] = {}
        self._local_errors: list[dict[DataType, float]] = []

    @torch.no_grad()
    def prepare(self) -> Iterator[None]:
        inputs = {operand(layer): _Inputs() for group in self.groups for layer in group.layers}
        evaluator = Evaluator([*inputs])
        for call in self._fitted:
            for (node, seen), x in zip(inputs.items(), evaluator(self._source.bind(call.inputs)), strict=True):
                is_linear = any(user.target is aten.linear.default for user in node.users)
                seen.add(_valid_rows(x, self._scorer.mask_of(call)) if is_linear else x, len(self._fitted))
            yield
        for group in self.groups:
            self._fit(group, inputs)
            yield

    def scheme_for(self, plan: Plan) -> dict[str, LayerScheme]:
        plain = super().scheme_for(plan)
        return {name: self._int8[name] if own.data_type == "INT8" else own for name, own in plain.items()}

    def simulation(self, plan: Plan) -> Run:
        """Rounds the weights once for all calls."""
        marked = self._marked(plan)
        constants = dict.fromkeys(x for x in marked.graph.nodes if x.op != "output" and is_constant(x))
        rounded = [x for x in constants if is_tensor(x) and not x.users.keys() <= constants.keys()]
        known = dict(zip((node.name for node in rounded), evaluate(rounded, marked.weights), strict=True))
        evaluator = Evaluator(outputs_of(marked.graph), known)
        return lambda inputs: [*map(to_numpy, evaluator(marked.bind(inputs) | known))]

    def effects(self, position: int) -> Effects:
        """Runs the model with the group in int8. Its other precisions are scaled by their errors in its own output."""
        group, local = self.groups[position], self._local_errors[position]
        marked = self._marked(self.only(position, "INT8"), among_int8=True)
        earlier = {layer.name for layer in self._layers if layer < group.layers[0]}
        evaluator, losses = Evaluator(outputs_of(marked.graph), earlier), []
        for call, results in self._results.items():
            outputs = evaluator(marked.bind(call.inputs) | {name: results[name] for name in earlier})
            losses.append(self._scorer.loss(call, [*map(to_numpy, outputs)]))
        gain = statistics.fmean(losses) / (local["INT8"] or 1)
        return {kind: gain * error for kind, error in local.items()} | {"INT8": statistics.fmean(losses)}

    @functools.cached_property
    def _layers(self) -> list[Node]:
        return [layer for group in self.groups for layer in group.layers]

    @functools.cached_property
    def _components(self) -> int:
        each = sum(math.prod(map(fixed, shape(operand(layer, 1))[1:])) for layer in self._layers)
        return max(_FEWEST_COMPONENTS, min(_COMPONENT_NUMBERS // each, _MOST_COMPONENTS))

    @functools.cached_property
    def _results(self) -> dict[SampleCall, dict[str, Tensor]]:
        """Keeps every layer's result in float32, so that a run can start at the layer that it changes."""
        evaluator, names = Evaluator(self._layers), [layer.name for layer in self._layers]
        return {call: dict(zip(names, evaluator(self._source.bind(call.inputs)), strict=True)) for call in self._probed}

    def _marked(self, plan: Plan, *, among_int8: bool = False) -> Decomposed:
        settings = {"limits_pairs": self._limits_pairs, "simulates": True, "among_int8": among_int8}
        return mixed(self._source, self.scheme_for(plan), **settings)

    def _fit(self, group: LayerGroup, inputs: Mapping[Node, _Inputs]) -> None:
        distinct = {formula_of(operand(layer, 1), self._source.weights): layer for layer in group.layers}
        seen = [inputs[node] for node in dict.fromkeys(map(operand, group.layers))]
        layers, samples = [*map(self._weights_of, distinct.values())], [x for own in seen for x in own.samples]
        names = [*map(scheme.name_of, distinct.values())]
        if len({x.shape[1] for x in samples}) > 1 or len({layer.geometry is None for layer in layers}) > 1:
            # These layers read different parts of one weight. No settings would suit them all.
            self._int8 |= dict.fromkeys(names, LayerScheme())
            self._local_errors.append(dict.fromkeys(group.data_types, 1.0) | {"FLOAT32": 0.0})
            return
        fitter = Fitter(layers, samples, limits_pairs=self._limits_pairs, components=self._components)
        low, high = torch.stack([own.extremes for own in seen]).unbind(1)
        schemes, error = fitter.fit(torch.stack([low.amin(0), high.amax(0)]), may_scale=_may_scale(group))
        for name, own in zip(names, schemes, strict=True):
            self._int8[name] = (
                own if names.count(name) == 1 else replace(own, input_components=None, bias_correction=None)
            )
        others: Effects = {own: fitter.error_in(own) for own in group.data_types if own not in ("INT8", "FLOAT32")}
        self._local_errors.append({"INT8": error, "FLOAT32": 0.0, **others})

    def _weights_of(self, layer: Node) -> LayerWeights:
        (weight,), (_, _, _, *geometry) = evaluate([operand(layer, 1)], self._source.weights), arguments(layer).values()
        return LayerWeights(weight, geometry or None, is_depthwise(layer))


class _Inputs:
    """Keeps some of what a layer is given, and each channel's extremes in all of it."""

    def __init__(self) -> None:
        self.samples, self.extremes = list[Tensor](), torch.zeros(0)

    def add(self, x: Tensor, calls: int) -> None:
        if not x.numel():
            return
        low, high = x.transpose(0, 1).flatten(1).aminmax(dim=1)
        if self.samples:
            low, high = low.minimum(self.extremes[0]), high.maximum(self.extremes[1])
        self.extremes = torch.stack([low, high])
        if x.dim() == 2:
            kept = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[: -(-_ROWS // calls)]
            self.samples.append(x[kept])
        elif sum(map(len, self.samples)) < _FEWEST_IMAGES or sum(own.numel() for own in self.samples) < _ELEMENTS:
            self.samples.append(x[:_FEWEST_IMAGES].clone())


def _valid_rows(x: Tensor, mask: Array | None) -> Tensor:
    """Returns the rows of a linear layer's input, without those of the padding."""
    rows = x.reshape(-1, x.shape[-1])
    is_by_token = mask is not None and (x.shape[:-1] == mask.shape or x.shape[:-1] == (mask.size,))
    return rows[torch.from_numpy(mask.reshape(-1) != 0)] if is_by_token and mask is not None else rows


def _may_scale(group: LayerGroup) -> bool:
    """Tells whether a convolution's input can be scaled by the layer that computes it, which then has no other user."""
    x, sides = scheme.unpadded_input(first := group.layers[0])
    readers = operand(first).users if sides and len(x.users) == 1 else x.users
    is_plain = all(shape(operand(layer, 1))[1] == shape(operand(layer))[1] for layer in group.layers)
    return is_plain and x.op != "placeholder" and set(readers) == set(group.layers)
