"""Decomposes an exported program into a functional graph of the ops that the passes and IREE support."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from iree.compiler.extras.fx_as_strided import rewrite_as_strided
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph

from runner.core.interface.arrays import Array, to_numpy, to_torch
from runner.core.interface.host_code import HostCode
from runner.core.interface.signature import Signature
from runner.errors import UsageError
from runner.graph import edit, host
from runner.graph.dimensions import may_have_small_sizes, require_matching_lengths, symbols_in
from runner.graph.evaluate import Evaluator, dimensions_in, outputs_of
from runner.graph.nodes import ASSERTION, mark_constancy, value
from runner.graph.ops import cache, opaque
from runner.graph.passes import assertions, branches, broadcasts, decompositions, refusals
from runner.graph.rounding import RandomRounding
from runner.graph.running_time import seconds_to_verify
from runner.graph.stages import split

_MAX_NUDGED_ELEMENTS = 2**16


@dataclass(frozen=True)
class Decomposed:
    graph: Graph
    weights: Mapping[str, torch.Tensor]
    """Each weight is keyed by the name of its node. The other placeholders are the inputs, in order."""
    has_few_rows: bool = False
    """This says that a dynamic number of rows is usually small, as in a step of decoding. It affects only speed."""
    packed_tables: frozenset[str] = frozenset()
    """Another function of the program has a linear layer with each of these embedding tables as its weight."""
    is_prepared: bool = False
    """This is true of a graph that `quantization.scheme.prepared` has returned."""

    @functools.cached_property
    def stages(self) -> tuple[HostCode, dict[str, tuple[Decomposed, Signature]]] | None:
        """Returns the host code and the stages of a graph whose sizes or control flow depend on its data."""
        if not host.is_staged(self.graph):
            return None
        code, stages = split(self.graph)
        return code, {name: (replace(self, graph=stage.graph), stage.signature) for name, stage in stages.items()}

    def in_stages(self, inputs: Sequence[Array], run: Callable[[Decomposed, list[Array]], list[Array]]) -> list[Array]:
        """Runs the host code in the given way for each stage. It raises what PyTorch would for invalid inputs."""
        assert self.stages
        code, stages = self.stages
        try:
            return code.run(inputs, lambda name, arrays: run(stages[name][0], arrays))
        except UsageError as error:
            raise RuntimeError(str(error)) from error

    def bind(self, inputs: Sequence[Array]) -> dict[str, torch.Tensor]:
        """Returns the value of every placeholder for a call with these inputs."""
        pairs = zip(self._inputs, inputs, strict=True)
        return {**self.weights, **{name: to_torch(array.copy()) for name, array in pairs}}

    def run(self, inputs: Sequence[Array], precision: torch.dtype | None = None, nudge: float = 0) -> list[Array]:
        """Runs the graph in PyTorch. The results have the graph's own dtypes, whatever `precision` is.

        A `nudge` shrinks the inputs and the small weights by that fraction, so that every rounding error changes.
        """
        if self.stages:
            return self.in_stages(inputs, lambda stage, arrays: stage.run(arrays, precision, nudge))
        bound = self.bind(inputs)
        for name, tensor in bound.items() if nudge else ():
            is_large_weight = name in self.weights and tensor.numel() > _MAX_NUDGED_ELEMENTS
            if tensor.is_floating_point() and not is_large_weight:
                bound[name] = torch.where(tensor == tensor.round(), tensor, tensor * (1 - nudge))  # Masks stay exact.
        return self._arrays(self._evaluator(bound, precision))

    def randomly_rounded(self, inputs: Sequence[Array], number: int, *, is_approximate: bool = False) -> list[Array]:
        if self.stages:
            return self.in_stages(
                inputs, lambda stage, x: stage.randomly_rounded(x, number, is_approximate=is_approximate)
            )
        rounding = RandomRounding(number, is_approximate=is_approximate)
        return self._arrays(self._evaluator(self.bind(inputs), torch.float64, rounding))

    def seconds_to_verify(self, inputs: Sequence[Array]) -> float:
        """Estimates the time. The sizes that depend on data are taken to grow with the inputs."""
        given = dimensions_in(self.graph, dict(zip(self._inputs, inputs, strict=True)))
        traced = {name: size.node.hint for name, size in symbols_in(self.graph).items()} if self.stages else {}
        growth = max((size / max(1, traced[name]) for name, size in given.items() if name in traced), default=1)
        return seconds_to_verify(self.graph, {name: round(size * growth) for name, size in traced.items()} | given)

    @functools.cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(outputs_of(self.graph))

    @property
    def _inputs(self) -> list[str]:
        placeholders = self.graph.find_nodes(op="placeholder")
        return [node.name for node in placeholders if node.name not in self.weights and not host.is_found_size(node)]

    def _arrays(self, results: Sequence[torch.Tensor]) -> list[Array]:
        pairs = zip(outputs_of(self.graph), results, strict=True)
        return [to_numpy(result.to(value(node).dtype)) for node, result in pairs]


def decompose(exported: ExportedProgram, *, is_training: bool, also: Sequence[str] = ()) -> Decomposed:
    """Decomposes the program, or raises if it cannot be compiled. `also` names more ops to decompose."""
    # PyTorch would trace its own check of the inputs' sizes, in which each `min` or `max` becomes a new condition.
    exported._guards_code = []
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.no_grad(),
            # An op keeps the stack trace of the one that it comes from. Recording one for each sum of sizes is slow.
            mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True, create=True),
            host.small_sizes(host.is_staged(exported.graph) or may_have_small_sizes(exported.graph)),
        ):
            exported = exported.run_decompositions(decompositions.table(also))
            for submodule in exported.graph_module.modules():
                for node in submodule.graph.nodes:
                    node.meta["constant"] = False  # `emit` needs this key. Its real value is set below.
                assertions.keep_in_tensors(submodule.graph)
            branches.inline(exported.graph_module)
            require_matching_lengths(exported.graph)
            # `as_strided` depends on PyTorch's memory layout, so it is resolved while the graph still has strides.
            rewrite_as_strided(exported.graph)
    except Exception as error:
        raise refusals.undecomposable(error, is_training=is_training) from error
    refusals.check(exported, is_training=is_training)
    weights = weights_of(exported)
    graph = edit.copy(exported.graph)
    edit.inline_sizes(graph)
    for node in graph.nodes:
        if node.op == "get_attr":
            weights[node.name] = getattr(exported.graph_module, node.target)
            node.meta["val"] = value(next(iter(graph.nodes))).new_empty(value(node).shape, dtype=value(node).dtype)
        if node.target is ASSERTION:
            node.meta["val"] = None
        mark_constancy(node)
        if node.target is host.ON_HOST:
            node.args, node.meta["constant"] = (*node.args[:2], []), False
        if node.op == "placeholder":
            node.meta["constant"] = node.name in weights
    cache.expand(graph)
    opaque.expand(graph)
    broadcasts.make_static(graph)
    return Decomposed(graph, weights)


def weights_of(exported: ExportedProgram) -> dict[str, torch.Tensor]:
    """Returns the parameters, buffers and captured tensors, keyed by placeholder name."""
    stored: dict[str | None, Any] = {**exported.state_dict, **exported.constants}
    specs = exported.graph_signature.input_specs
    return {spec.arg.name: stored[spec.target].detach() for spec in specs if spec.kind != InputKind.USER_INPUT}
