"""Defines the compilation unit of a model that generates, which is several functions over one set of weights."""

from __future__ import annotations

import collections
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.fx import Node

from runner.builder import keys
from runner.builder.unit import GraphUnit, RewrittenUnit, linked
from runner.core.interface.arrays import Array, Run, to_numpy
from runner.core.interface.signature import Signature
from runner.core.interface.sizes import Sizes, evaluate
from runner.core.options.table import Options
from runner.core.recipes import Recipe
from runner.graph import linking
from runner.graph.digest import graph_digest
from runner.graph.dimensions import with_traced_sizes
from runner.graph.float64 import in_float64
from runner.graph.nodes import aten, is_constant, operand, shape, value
from runner.graph.passes.decompose import Decomposed, weights_of
from runner.graph.sizes import Formula
from runner.graph.specialization import specialized
from runner.graph.views import VIEW_OPS
from runner.runtime.devices import UNKNOWN_WORK
from runner.runtime.generation import decoder
from runner.runtime.generation.decoder import DECODE, PREFILL
from runner.runtime.verify.cases import random_case, resized
from runner.runtime.verify.reference import Reference
from runner.runtime.verify.results import SAMPLED_TEXT

if TYPE_CHECKING:
    from runner.frontend.generation.capture import GenerationProgram

Graphs = Mapping[str, Decomposed]
RunGraph = Callable[[Decomposed, Sequence[Array]], list[Array]]

_SMALLEST = [
    {"batch": batch, "length": length, "kept": length, "total": total, "source": 1, "capacity": 200}
    for batch in (1, 2)
    for length, total in ((1, 1), (1, 2), (2, 2))
]
_SAMPLED = (5, 37)
_S_PER_WEIGHT, _S_PER_MULTIPLY_ADD = 3e-9, 4e-11
# The original is too slow to be run past a sliding window that is longer than this.
_LONGEST_VERIFIED_WINDOW = 256


class GenerationUnit(GraphUnit):
    """Builds `prefill` and an encoder from their traces, and `decode` from the trace of `prefill`."""

    program: GenerationProgram

    def __init__(self, program: GenerationProgram, dtype: str, options: Options) -> None:
        super().__init__(program, dtype, is_tf32=options.enable_tf32)
        self._options = options
        self._functions = functools.cache(self._decompose)

    @property
    def gemm_dtype(self) -> str:
        return self.dtype

    @property
    def functions(self) -> Graphs:
        """Returns the graph of each traced function, before any recipe has changed it."""
        return self._functions(())

    @property
    def reference(self) -> Reference:
        def exactly(graph: Decomposed, inputs: Sequence[Array]) -> list[Array]:
            return graph.run(inputs, torch.float64)

        graphs, lowered = self._functions(()), None if self._precision == torch.float32 else self._precision
        return Reference(
            original=self.program.run_original,
            exact=self.scorer(graphs, exactly),
            rounded=self.scorer(graphs, lambda graph, inputs: graph.run(inputs, lowered)),
            is_lowered=lowered is not None,
            original_in_float64=functools.partial(in_float64, self.program.run_original),
            cases=self._cases,
        )

    def scorer(self, graphs: Graphs, run: RunGraph = Decomposed.run) -> Run:
        """Returns a function that computes the program's logits in PyTorch, with each graph run in the given way."""
        return lambda inputs: [decoder.score(self._in_torch(graphs, run), inputs, steps=0)]

    def digests(self) -> tuple[str, str]:
        """Returns the two digests. Which weights the functions share is part of the program."""
        distinct, graphs = dict[object, tuple[int, torch.Tensor]](), list[object]()
        for name, program in self.program.functions.items():
            weights = weights_of(program.exported).values()
            numbers = [distinct.setdefault(linking.identity_of(x), (len(distinct), x))[0] for x in weights]
            graphs += [name, graph_digest(program.exported.graph_module), numbers]
        checkpoint = np.frombuffer(repr(replace(self.program.checkpoint, name="")).encode(), np.uint8)
        weights_digest = keys.digest_of_arrays([*(to_numpy(x) for _, x in distinct.values()), checkpoint])
        return hashlib.sha256(repr((graphs, self.dtype)).encode()).hexdigest(), weights_digest

    def seconds_to_verify(self, inputs: Sequence[Array]) -> float:
        """Estimates the time from the weights, each of which takes a multiply-add for each token."""
        weights = sum(x.numel() for x in self.functions[PREFILL].weights.values())
        return weights * (_S_PER_WEIGHT + _S_PER_MULTIPLY_ADD * inputs[-1].size)

    def check(self) -> None:
        self._functions(())

    def rewrite(self, recipe: Recipe) -> RewrittenUnit:
        graphs = self._with_decode(self._functions(recipe.decomposed))
        parts = {
            name: self.rewrite_graph(graph, self._signature_of(name, graph), recipe) for name, graph in graphs.items()
        }
        signature = replace(self.program.signature, functions={name: part.signature for name, part in parts.items()})
        whole = linked(parts, signature)
        return replace(
            whole,
            work=UNKNOWN_WORK,
            weights_digest=parts[PREFILL].weights_digest,
            step_bytes=_weight_bytes(parts[DECODE].nodes),
        )

    def run_graphs(self, recipe: Recipe, inputs: Sequence[Array]) -> list[Array]:
        return [
            decoder.score(self._in_torch(self._with_decode(self._functions(recipe.decomposed)), Decomposed.run), inputs)
        ]

    def graphs_run_by(self, recipe: Recipe, inputs: Sequence[Array]) -> list[tuple[Decomposed, Sequence[Array]]]:
        calls: dict[int, tuple[Decomposed, Sequence[Array]]] = {}

        def note(graph: Decomposed, arrays: Sequence[Array]) -> list[Array]:
            calls[id(graph)] = graph, arrays
            return graph.run(arrays)

        decoder.score(self._in_torch(self._with_decode(self._functions(recipe.decomposed)), note), inputs, steps=1)
        return [*calls.values()]

    def _with_decode(self, graphs: Graphs) -> Graphs:
        return {**graphs, DECODE: _for_one_token(graphs[PREFILL], self.program.functions[PREFILL].signature)}

    def _in_torch(self, graphs: Graphs, run: RunGraph) -> _InTorch:
        signatures = {name: program.signature for name, program in self.program.functions.items()}
        return _InTorch(replace(self.program.signature, functions=signatures), graphs, run)

    def prefill_inputs(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """Returns what `prefill` is given when a decoder-only model scores these tokens, without running it."""
        ids, mask = inputs
        given = {"input_ids": ids, "attention_mask": mask, "position_ids": decoder.positions_of(mask)}
        specs = self.program.functions[PREFILL].signature.inputs
        lengths = collections.defaultdict[str, int](lambda: ids.shape[1], batch=len(ids))
        return [
            given[spec.name] if spec.name in given else np.zeros(spec.shape_at(lengths), spec.dtype) for spec in specs
        ]

    def _signature_of(self, name: str, decomposed: Decomposed) -> Signature:
        """Returns a function's signature, without the conditions that the smallest sizes break.

        Those come from tracing, which assumes that no size is 1 and that sizes which differ in the example always do.
        Verification runs the model at the smallest sizes, and so shows whether it holds there.
        """
        traced = with_traced_sizes(
            self.program.functions[PREFILL if name == DECODE else name].signature, decomposed.graph
        )
        names = [dimension.name for dimension in traced.sizes.dimensions]
        points = [{name: point.get(name, point["total"]) for name in names} for point in _SMALLEST]
        conditions = tuple(item for item in traced.sizes.conditions if all(evaluate(item, point) for point in points))
        return replace(traced, sizes=Sizes(tuple(replace(item, low=1) for item in traced.sizes.dimensions), conditions))

    def _decompose(self, also: tuple[str, ...]) -> Graphs:
        graphs = {name: own.decomposed(also) for name, own in self.program.functions.items()}
        layers = {
            linking.identity_of(graph.weights[operand(node, 1).name])
            for graph in graphs.values()
            for node in graph.graph.find_nodes(op="call_function", target=aten.linear.default)
            if operand(node, 1).name in graph.weights
        }
        return {
            name: replace(
                graph,
                packed_tables=frozenset(key for key, x in graph.weights.items() if linking.identity_of(x) in layers),
            )
            for name, graph in graphs.items()
        }

    def _cases(self) -> dict[str, list[Array]]:
        """Returns text that the model has sampled, cut to the sizes at which generation takes different paths."""
        program, longest = self.program, self.program.checkpoint.max_length
        batch, length = _SAMPLED[0], min(_SAMPLED[1], longest)
        inputs = self.sampled(batch, length, self._options.seed)
        cases = {SAMPLED_TEXT: inputs, **{f"draw of {n} by 2 tokens": self._resized(inputs, n, 2) for n in (1, 2)}}
        windows = [size + 2 * decoder.VERIFIED_STEPS for size in program.windows if size <= _LONGEST_VERIFIED_WINDOW]
        if length < (beyond := min(max(windows, default=0), longest)):
            cases["draw past the sliding window"] = self._resized(inputs, 1, beyond)
        if not program.original.source_names:  # The text of each row but the first starts later, after some padding.
            for row in range(1, batch):
                for array in inputs:
                    array[row] = np.concatenate([np.zeros(row * length // (2 * batch), np.int64), array[row]])[:length]
        return cases

    def sampled(self, batch: int, length: int, seed: int) -> list[Array]:
        """Returns inputs whose tokens the original has sampled, after a first one that is drawn at random."""
        program, generator = self.program, np.random.default_rng([seed, 4])
        first = generator.integers(0, program.signature.outputs[0].shape_at({"batch": 1, "length": 1})[-1], (batch, 1))
        source = [
            resized(array, (batch, *array.shape[1:])) for array in program.example[: len(program.original.source_names)]
        ]
        source = random_case(program.signature.inputs[: len(source)], source, seed)
        ids = program.original.sample(first, length, seed, source)
        return [*source, ids] if source else [ids, np.ones_like(ids)]

    def _resized(self, inputs: Sequence[Array], batch: int, length: int) -> list[Array]:
        values = self.program.signature.dimensions_of([array.shape for array in inputs]) | {
            "batch": batch,
            "length": length,
        }
        values |= {"source": 1} if length == 2 else {}
        pairs = zip(self.program.signature.inputs, inputs, strict=True)
        return [resized(array, spec.shape_at(values)).copy() for spec, array in pairs]


def _weight_bytes(nodes: Sequence[Node]) -> int:
    """Counts the bytes of the weights that a call reads whole, which leaves out the tables that it looks rows up in."""

    def is_read(node: Node) -> bool:
        lookups = (aten.embedding.default, aten.index.Tensor)
        return any(is_read(user) if user.target in VIEW_OPS else user.target not in lookups for user in node.users)

    return sum(value(node).numel() * value(node).itemsize for node in nodes if node.op == "get_attr" and is_read(node))


def _for_one_token(prefill: Decomposed, signature: Signature) -> Decomposed:
    placeholders = [node for node in prefill.graph.find_nodes(op="placeholder") if not is_constant(node)]
    inputs = dict(zip((spec.name for spec in signature.inputs), placeholders, strict=True))
    sizes = shape(inputs["input_ids"])[1], shape(inputs["kept"])[0]
    graph = specialized(prefill.graph, {size: 1 for size in sizes if isinstance(size, Formula)})
    return replace(prefill, graph=graph, has_few_rows=True)


@dataclass
class _InTorch:
    """Runs the functions' graphs in PyTorch, in place of a `Session`."""

    signature: Signature
    graphs: Graphs
    run: RunGraph

    def call(self, name: str, arrays: Sequence[Any], state: dict[str, Any]) -> list[Any]:
        signature = self.signature.functions[PREFILL if name == DECODE else name]
        graph = self.graphs.get(name) or self.graphs[PREFILL]
        held = [to_numpy(state[spec.name]) for spec in signature.inputs[len(arrays) :]]
        results = dict(zip(signature.outputs, self.run(graph, [*arrays, *held]), strict=True))
        state |= {spec.name: self.upload(array) for spec, array in results.items() if spec.name in signature.state}
        return [array for spec, array in results.items() if spec.name not in signature.state]

    def upload(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(array)
