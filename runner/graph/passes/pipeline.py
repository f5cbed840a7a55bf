"""Runs the graph passes in order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Graph, Node

from runner.core.interface.dtypes import name_of
from runner.core.recipes import Recipe
from runner.graph import edit
from runner.graph.ops import (
    attention,
    blocks,
    cache,
    linear,
    normalization,
    planes,
    pooling,
    quantized,
    recurrent,
    rotary,
)
from runner.graph.ops.panels import PANEL, InPairs, Packing
from runner.graph.passes import (
    assertions,
    bfloat16,
    constants,
    convolutions,
    corrections,
    elementwise,
    embeddings,
    empties,
    epilogues,
    gathers,
    indices,
    layout,
    narrowing,
    padding,
    precision,
    prequantized,
    projections,
    requantization,
    scatters,
    state,
    sums,
    underflow,
    unsupported,
    views,
    written_attention,
    written_norms,
)
from runner.graph.passes.decompose import Decomposed


@dataclass(frozen=True)
class Rewritten:
    graph: Graph
    constants: dict[str, constants.Constant]
    checks: indices.IndexChecks
    gemm_dtype: str = "float32"
    """A GEMM rounds its operands to this type. See `Recipe.gemm_dtype`."""
    algorithms: Sequence[convolutions.Algorithm] = ()
    in_place: Sequence[int] = ()
    """The outputs at these positions are state that the program updates in place."""


def rewrite(
    source: Decomposed, recipe: Recipe, *, own_dtype: torch.dtype, dtype: torch.dtype, links: state.Links | None = None
) -> Rewritten:
    """Rewrites a model of `own_dtype` to keep its matrices in `dtype`. No choice depends on a weight's value."""
    graph = edit.copy(source.graph)
    if own_dtype in precision.SIXTEEN_BIT:
        precision.widen(graph)
    views.canonicalize(graph)
    if not recipe.has_integer_kernels:
        prequantized.remove_markers(graph)
    asserted, checks = assertions.guard(graph), indices.guard(graph, (links or {}).values())
    checks = replace(checks, guards=asserted + checks.guards)
    empties.remove(graph)
    underflow.fuse_logarithms(graph)
    gemm_dtype, storage = recipe.gemm_dtype(name_of(dtype)), dtype if dtype in precision.SIXTEEN_BIT else torch.float32
    packing = Packing(storage, PANEL if gemm_dtype == "float32" else 1, gemm_dtype == "tf32", recipe.has_bfloat16_dot)
    if in_pairs := recipe.has_bfloat16_dot and gemm_dtype == "bfloat16":
        packing = InPairs()
    algorithms = _fuse(graph, source, recipe, packing) if recipe.own_kernels else []
    if not recipe.own_kernels and recipe.winograd == "always":
        convolutions.separate_biases(graph)
    corrections.correct(graph)
    unsupported.check(graph)
    if recipe.long_sums != "serial":
        is_left_to_iree = recipe.long_sums == "kernels" and not recipe.has("normalization")
        sums.split(graph, "float64" if is_left_to_iree else recipe.long_sums)
        if recipe.long_sums == "kernels" and recipe.has("elementwise"):
            elementwise.fuse(graph, on_cpu=True)
    gathers.avoid_strided_slices(graph)
    in_place = _update_state(graph, links or {}, recipe)
    if in_pairs:
        bfloat16.between_kernels(graph)
    elif recipe.has_bfloat16_dot and not prequantized.is_marked(source.graph):
        bfloat16.around_narrow_layers(graph)
    elif gemm_dtype in ("float16", "bfloat16"):
        narrowing.between_kernels(graph, dtype)
    return Rewritten(*constants.split(graph, source.weights), checks, gemm_dtype, algorithms, in_place)


def portable_form(source: Decomposed) -> tuple[Graph, dict[str, constants.Constant]]:
    """Returns the graph and its original weights, with nothing fused or folded, so that it suits any target."""
    graph = edit.copy(source.graph)
    views.canonicalize(graph)
    prequantized.remove_markers(graph)
    for node in graph.nodes:
        node.meta["constant"] = node.name in source.weights
    return constants.split(graph, source.weights)


def _update_state(graph: Graph, links: state.Links, recipe: Recipe) -> list[int]:
    """Makes sure that a scatter changes only the memory that it should, and returns the outputs that are in place.

    The recipes without our kernels are the last resort, so they do not rely on IREE to write in place.
    """
    candidates = links if recipe.own_kernels else {}

    def writes() -> set[Node]:
        return {node for chain in state.writes_in_place(graph, candidates).values() for node in chain}

    if candidates and recipe.has("rotary"):
        cache.fuse(graph, writes())
    in_place = state.writes_in_place(graph, candidates)
    scatters.isolate(graph, writes())
    state.mark(graph, links, in_place)
    return [*in_place]


def _fuse(graph: Graph, source: Decomposed, recipe: Recipe, packing: Packing) -> list[convolutions.Algorithm]:
    blocks.expand(graph)
    linear.recognize(graph)
    views.simplify(graph)
    prequantized.use_integer_kernels(graph)
    if recipe.has("attention"):
        written_attention.recognize(graph)
    if recipe.has("normalization"):
        written_norms.recognize(graph)
    if recipe.has("projections"):
        projections.merge(graph)
    quantized.expand_fake_quantize(graph)
    if recipe.has("matmul"):
        linear.fuse(graph, packing, has_few_rows=source.has_few_rows)
        embeddings.store_tables(graph, packing, source.packed_tables)
    if recipe.has("rotary"):
        rotary.fuse(graph)
    if recipe.has("recurrence"):
        recurrent.fuse(graph)
    if recipe.has("attention"):
        attention.fuse(graph)
    if recipe.has("normalization"):
        normalization.fuse(graph)

    if recipe.has("batch_norm"):
        convolutions.fold_batch_norm(graph)
    algorithms = []
    if recipe.has("convolution"):
        algorithms = convolutions.fuse(graph, recipe, packing)
        pooling.fuse(graph)
        layout.sink_permutes(graph)

    views.simplify(graph)
    if recipe.has("padding"):
        padding.skip(graph)
    if recipe.has("epilogues"):
        epilogues.fuse(graph, on_cpu=recipe.long_sums == "kernels")
        views.simplify(graph)
        requantization.fuse(graph)
        blocks.fuse_norms(graph)
    if recipe.has("elementwise") and recipe.pads_first:
        planes.fuse(graph)
    if recipe.has("elementwise"):
        elementwise.fuse(graph, on_cpu=recipe.tensor_cores == "never")
    return algorithms
