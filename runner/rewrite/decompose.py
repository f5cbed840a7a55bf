"""From an exported program to a functional graph of the ops that the rewrites and IREE know."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from iree.compiler.extras.fx_as_strided import rewrite_as_strided
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph

from runner.errors import ModelError, summarize
from runner.graph import edit
from runner.graph.nodes import aten, mark_constancy, value
from runner.rewrite import refusals

# Whole, these become our kernels.
_KEPT = (aten.linear.default, aten.scaled_dot_product_attention.default)
# PyTorch leaves these whole, and IREE cannot lower them.
_ADDED = (aten.upsample_bilinear2d.vec, aten.upsample_bilinear2d.default)


@dataclass(frozen=True)
class Decomposed:
    graph: Graph
    weights: Mapping[str, torch.Tensor]
    """By the name of the node that reads each. The other placeholders are the inputs, in order."""


def decompose(exported: ExportedProgram, *, is_training: bool) -> Decomposed:
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            exported = exported.run_decompositions(_table())
            # `as_strided` reads memory as PyTorch laid it out, so it is resolved while the graph still says how.
            rewrite_as_strided(exported.graph)
    except Exception as error:
        raise ModelError(f"PyTorch could not decompose the model's graph: {summarize(error)}") from error
    refusals.check(exported, is_training=is_training)
    weights = weights_of(exported)
    graph = edit.copy(exported.graph)
    edit.prune(graph)
    for node in graph.nodes:
        if node.op == "get_attr":
            weights[node.name] = getattr(exported.graph_module, node.target)
            node.meta["val"] = value(next(iter(graph.nodes))).new_empty(value(node).shape, dtype=value(node).dtype)
        mark_constancy(node)
        if node.op == "placeholder":
            node.meta["constant"] = node.name in weights
    return Decomposed(graph, weights)


def weights_of(exported: ExportedProgram) -> dict[str, torch.Tensor]:
    """Parameters, buffers and captured tensors, by placeholder name."""
    stored: dict[str | None, Any] = {**exported.state_dict, **exported.constants}
    specs = exported.graph_signature.input_specs
    return {spec.arg.name: stored[spec.target].detach() for spec in specs if spec.kind != InputKind.USER_INPUT}


def _table() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = torch.export.default_decompositions().materialize()
    for op in _KEPT:
        table.pop(op, None)
    table |= torch._decomp.get_decompositions(_ADDED)
    table[aten._native_batch_norm_legit_no_training.default] = _batch_norm
    table[aten.fmod.Scalar] = lambda x, divisor: aten.fmod.Tensor(
        x, x.new_full((), divisor, dtype=torch.result_type(x, divisor))
    )
    return table


def _batch_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    mean: torch.Tensor,
    variance: torch.Tensor,
    momentum: float,
    epsilon: float,
) -> tuple[torch.Tensor, ...]:
    """One constant scale and one constant shift, the form that folds into a convolution."""
    wide = torch.promote_types(x.dtype, torch.float32)
    scale = torch.rsqrt(variance.to(wide) + epsilon) * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    per_channel = (-1,) + (1,) * (x.dim() - 2)
    return (x * scale.view(per_channel) + shift.view(per_channel)).to(x.dtype), x.new_empty(0), x.new_empty(0)
