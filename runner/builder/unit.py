"""A compilation unit is the graph or MLIR module that is being built. Both kinds offer the builder the same methods."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch.fx import Graph, Node

from runner.builder import keys
from runner.codegen.lowering import lower
from runner.core.interface.arrays import Array, to_numpy
from runner.core.interface.dtypes import is_float
from runner.core.interface.signature import Signature, TensorSpec
from runner.core.recipes import Recipe
from runner.core.targets.target import Target
from runner.errors import BuildError, ModelError, summarize, warn
from runner.frontend.mlir_program import MlirProgram
from runner.frontend.program import Program
from runner.graph import host, linking
from runner.graph.digest import graph_digest
from runner.graph.dimensions import with_traced_sizes
from runner.graph.float64 import in_float64
from runner.graph.nodes import is_tensor, numel
from runner.graph.ops.fused import FusedOp
from runner.graph.ops.recurrent import RECURRENCE
from runner.graph.passes import prequantized
from runner.graph.passes.constants import Constant
from runner.graph.passes.convolutions import Algorithm
from runner.graph.passes.decompose import Decomposed, weights_of
from runner.graph.passes.decompositions.recurrent import is_recurrent
from runner.graph.passes.pipeline import rewrite
from runner.runtime.artifact import ENTRY_POINT
from runner.runtime.devices import UNKNOWN_WORK
from runner.runtime.verify.reference import Reference


@dataclass(frozen=True)
class PackedWeights:
    """Holds the tensors of a weights file. A constant is computed on request, so only one is in memory at a time."""

    tensors: Mapping[str, Constant | Array]

    @property
    def specs(self) -> list[TensorSpec]:
        items = self.tensors.items()
        return [TensorSpec.of(name, x.node.meta["val"] if isinstance(x, Constant) else x) for name, x in items]

    def __iter__(self) -> Iterator[Array]:
        return (to_numpy(x.compute()) if isinstance(x, Constant) else x for x in self.tensors.values())


@dataclass(frozen=True)
class RewrittenUnit:
    """Holds what a recipe's passes make of a unit. Its MLIR and packed weights are computed only when asked for."""

    recipe: Recipe
    identity: str
    """Two recipes have the same identity if they produce the same MLIR."""
    signature: Signature
    work: int
    weights: PackedWeights
    graph: Graph | None = None
    text: str = ""
    """A unit that came as MLIR has this in place of a graph."""
    gemm_dtype: str = "float32"
    algorithms: Sequence[Algorithm] = ()
    functions: Mapping[str, Graph] = field(default_factory=dict)
    """A program of several functions has these in place of `graph`."""
    weights_digest: str = ""
    """This identifies packed weights that the original weights alone do not determine."""
    step_bytes: int | None = None

    @property
    def graphs(self) -> Mapping[str, Graph]:
        return {ENTRY_POINT: self.graph} if self.graph else self.functions

    @property
    def nodes(self) -> list[Node]:
        return [node for graph in self.graphs.values() for node in graph.nodes]

    def lower(self, target: Target) -> str:
        """Returns the MLIR for a target, with our kernels in the configurations that the recipe has for them."""
        if not self.graphs:
            return self.text
        return lower(self.graphs, target, self.recipe.tuning, gemm_dtype=self.gemm_dtype)


class CompilationUnit(Protocol):
    @property
    def program(self) -> Program | MlirProgram: ...

    @property
    def dtype(self) -> str: ...

    @property
    def gemm_dtype(self) -> str:
        """Returns the narrowest type that its layers may multiply in, which decides the instructions to build for."""

    @property
    def reference(self) -> Reference | None: ...

    def digests(self) -> tuple[str, str]:
        """Returns a digest of the program without its weights, and one of the weights."""

    def check(self) -> None:
        """Raises if no recipe could build it faithfully, and warns if none could as it was asked for."""

    def takes(self, recipe: Recipe) -> bool:
        """Tells whether the recipe can build this kind of unit."""

    def rewrite(self, recipe: Recipe) -> RewrittenUnit: ...


class GraphUnit:
    def __init__(self, program: Program, dtype: str, *, is_tf32: bool = False, unrolls: bool = False) -> None:
        """With `unrolls`, recurrent layers are written out step by step, which fixes their length."""
        self.program, self.dtype, self._unrolls = program, dtype, unrolls
        # TF32 has as many mantissa bits as float16, and so is held to float16's error.
        self._precision = torch.float16 if is_tf32 and dtype == "float32" else getattr(torch, dtype)

    @property
    def captured(self) -> Decomposed:
        """Returns the decomposed graph, before any recipe has changed it."""
        return self._decomposed(())

    @property
    def gemm_dtype(self) -> str:
        return "int8" if prequantized.is_marked(self.program.exported.graph) else self.dtype

    @property
    def reference(self) -> Reference:
        reference = replace(self.reference_for(self.captured), original=self.program.run_original)
        if self.program.with_cut_points and (stages := self.captured.stages):
            reference = replace(reference, original=self.program.with_cut_points, cut_points=stages[0].cut_points)
        if self.program.reference:
            return replace(reference, is_foreign=True)
        if self.program.signature.state:  # In float64, the original would change copies of its buffers.
            return reference
        return replace(reference, original_in_float64=functools.partial(in_float64, self.program.run_original))

    def digests(self) -> tuple[str, str]:
        exported = self.program.exported
        return graph_digest(exported.graph_module), keys.digest_of_arrays(map(to_numpy, weights_of(exported).values()))

    def check(self) -> None:
        stated = self.program.signature
        traced = with_traced_sizes(stated, self.captured.graph)
        for before, after in zip(stated.inputs, traced.inputs, strict=True):
            for axis, (wanted, size) in enumerate(zip(before.shape, after.shape, strict=True)):
                if isinstance(wanted, str) and isinstance(size, int):
                    warn(f"Axis {axis} of `{before.name}` is fixed at {size}, because a loop over it was unrolled.")

    def takes(self, recipe: Recipe) -> bool:
        return True

    def seconds_to_verify(self, inputs: Sequence[Array]) -> float:
        return self.captured.seconds_to_verify(inputs)

    def rewrite(self, recipe: Recipe) -> RewrittenUnit:
        decomposed = self.decomposed(recipe)
        signature = with_traced_sizes(self.program.signature, decomposed.graph)
        if not decomposed.stages:
            return self.rewrite_graph(decomposed, signature, recipe)
        code, stages = decomposed.stages
        with host.small_sizes(True):
            parts = {name: self.rewrite_graph(*stage, recipe) for name, stage in stages.items()}
        ranges = {spec.name: spec.indexes for part in parts.values() for spec in part.signature.inputs if spec.indexes}
        pairs = zip(signature.inputs, code.inputs.names, strict=True)
        inputs = tuple(replace(spec, indexes=ranges.get(name)) for spec, name in pairs)
        functions = {name: part.signature for name, part in parts.items()}
        return linked(parts, replace(signature, inputs=inputs, stages=functions, host_code=code))

    def decomposed(self, recipe: Recipe) -> Decomposed:
        """Returns the graph that the recipe's passes start from."""
        return self._decomposed(recipe.decomposed, unrolls=not (recipe.own_kernels and recipe.has("recurrence")))

    def run_graphs(self, recipe: Recipe, inputs: Sequence[Array]) -> list[Array]:
        """Runs in PyTorch what the recipe's passes start from."""
        return self.decomposed(recipe).run(inputs)

    def graphs_run_by(self, recipe: Recipe, inputs: Sequence[Array]) -> list[tuple[Decomposed, Sequence[Array]]]:
        """Returns each graph that a call with these inputs runs, with the inputs that this graph gets."""
        calls: dict[int, tuple[Decomposed, Sequence[Array]]] = {}

        def note(graph: Decomposed, arrays: Sequence[Array]) -> list[Array]:
            calls.setdefault(id(graph), (graph, arrays))
            return graph.run(arrays)

        if not (decomposed := self.decomposed(recipe)).stages:
            return [(decomposed, inputs)]
        with contextlib.suppress(RuntimeError, IndexError):
            decomposed.in_stages(inputs, note)
        return [*calls.values()]

    def reference_for(self, decomposed: Decomposed) -> Reference:
        """Returns the ways to run a graph, or a subgraph of it, in PyTorch."""
        precision, own = self._precision, self.program.dtype
        exact = functools.partial(decomposed.run, precision=torch.float64)
        rounded = functools.partial(decomposed.run, precision=None if precision == own else precision)

        def nearby(inputs: Sequence[Array], steps: int) -> tuple[list[Array], list[Array]]:
            nudge = steps * torch.finfo(precision).eps * 0.7
            return exact(inputs, nudge=nudge), rounded(inputs, nudge=nudge)

        return Reference(
            original=decomposed.run,
            exact=exact,
            rounded=rounded,
            nearby=nearby,
            is_lowered=precision.itemsize < own.itemsize,
            randomly_rounded=decomposed.randomly_rounded,
            seconds=decomposed.seconds_to_verify,
            ops=len(decomposed.graph.nodes),
        )

    def rewrite_graph(self, decomposed: Decomposed, signature: Signature, recipe: Recipe) -> RewrittenUnit:
        return run_passes(decomposed, signature, recipe, self.program.dtype, getattr(torch, self.dtype))

    def _decomposed(self, also: tuple[str, ...], *, unrolls: bool = False) -> Decomposed:
        if (unrolls or self._unrolls) and is_recurrent(self.program.exported.graph):
            also = (*also, str(RECURRENCE))
        return self.program.decomposed(also)


def linked(parts: Mapping[str, RewrittenUnit], signature: Signature) -> RewrittenUnit:
    """Joins the parts into one program, which has a function for each and one copy of each weight."""
    constants = linking.link({name: (part.graph, part.weights.tensors) for name, part in parts.items()})  # type: ignore[misc]
    return replace(
        next(iter(parts.values())),
        identity="".join(part.identity for part in parts.values()),
        signature=signature,
        work=max(part.work for part in parts.values()),
        weights=PackedWeights(constants),
        graph=None,
        functions={name: part.graph for name, part in parts.items() if part.graph},
        algorithms=[algorithm for part in parts.values() for algorithm in part.algorithms],
    )


def run_passes(
    decomposed: Decomposed, signature: Signature, recipe: Recipe, own: torch.dtype, dtype: torch.dtype
) -> RewrittenUnit:
    sources = {spec.name: n for n, spec in enumerate(signature.inputs)}
    links = {n: sources.get(spec.name) for n, spec in enumerate(signature.outputs) if spec.name in signature.state}
    try:
        rewritten = rewrite(decomposed, recipe, own_dtype=own, dtype=dtype, links=links)
    except ModelError:
        raise
    except Exception as error:
        raise BuildError(f"rewriting the graph failed with {summarize(error)}") from error
    nodes, checks, constants = rewritten.graph.nodes, rewritten.checks, rewritten.constants
    inputs = tuple(replace(spec, indexes=checks.inputs.get(n)) for n, spec in enumerate(signature.inputs))
    in_place = tuple(signature.outputs[n].name for n in rewritten.in_place)
    flops = sum(node.target.flops for node in nodes if isinstance(node.target, FusedOp))
    work = flops // 16 + sum(numel(node) for node in nodes if is_tensor(node))
    return RewrittenUnit(
        recipe=recipe,
        identity=repr([node.target for node in nodes]),
        signature=replace(signature, inputs=inputs, guards=checks.guards, in_place=in_place),
        work=work if isinstance(work, int) else UNKNOWN_WORK,
        weights=PackedWeights(constants),
        graph=rewritten.graph,
        gemm_dtype=rewritten.gemm_dtype,
        algorithms=rewritten.algorithms,
    )


@dataclass(frozen=True)
class MlirUnit:
    program: MlirProgram
    gemm_dtype = "float32"

    @property
    def dtype(self) -> str:
        specs = (*self.program.signature.outputs, *self.program.signature.inputs)
        return next((spec.dtype for spec in specs if is_float(spec.dtype)), "float32")

    @property
    def reference(self) -> Reference | None:
        return Reference(self.program.reference) if self.program.reference else None

    def digests(self) -> tuple[str, str]:
        described = f"{self.program.text}\0{PackedWeights(self.program.weights).specs}"
        return hashlib.sha256(described.encode()).hexdigest(), keys.digest_of_arrays(self.program.weights.values())

    def check(self) -> None:
        """Does nothing, because only the compiler can tell whether a module is valid."""

    def takes(self, recipe: Recipe) -> bool:
        return not recipe.own_kernels

    def rewrite(self, recipe: Recipe) -> RewrittenUnit:
        program = self.program
        weights = PackedWeights(program.weights)
        return RewrittenUnit(recipe, "", program.signature, UNKNOWN_WORK, weights, text=program.text)
