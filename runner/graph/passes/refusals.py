"""Refuses models that cannot be compiled faithfully, and explains why."""

from __future__ import annotations

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Graph, Node

from runner.errors import ModelError, RunnerError, UsageError, summarize
from runner.graph.nodes import arguments, aten, describe, is_data_dependent


def check(exported: ExportedProgram, *, is_training: bool) -> None:
    """Raises if the model is random, mutates a tensor, or has control flow or sizes that depend on its data.

    Training mode is refused only if it shows in the graph, as randomness or as an update of running statistics.
    """
    check_side_effects(exported.graph)
    changed = [spec for spec in exported.graph_signature.output_specs if spec.kind != OutputKind.USER_OUTPUT]
    random = [node for node in exported.graph.nodes if _is_random(node)]
    if is_training and (random or any(spec.kind == OutputKind.BUFFER_MUTATION for spec in changed)):
        effect = f"runs {describe(random[0])} at random" if random else f"updates `{_name(changed[0].target)}`"
        raise UsageError(f"The model is in training mode, where it {effect}.\nCall model.eval() before compiling it.")
    if random:
        raise ModelError(
            f"The model draws random numbers ({describe(random[0])}), so it cannot be verified.\n"
            "Pass them in as an input."
        )
    if changed:
        is_input = changed[0].kind == OutputKind.USER_INPUT_MUTATION
        what = "one of its inputs" if is_input else f"`{_name(changed[0].target)}`"
        raise ModelError(
            f"The model changes {what} in place, in a way that cannot be kept as state.\n"
            "Return the new value instead, or work on a clone."
        )
    check_sizes(exported.graph)


def check_sizes(graph: Graph) -> None:
    """Raises if a size or the control flow depends on data in a way that host code cannot take over."""
    for node in graph.nodes:
        _check_is_static(node)


def check_side_effects(graph: Graph) -> None:
    """Raises if an op has a side effect. PyTorch counts the check that follows a matrix factorization as one."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects):
        is_check = node.args[1] is aten._linalg_check_errors.default
        raise ModelError(
            f"tankrun cannot compile {node.args[3] if is_check else node.args[1]}.\n"
            "Write it with other ops, or compute it outside the compiled model."
        )


def undecomposable(error: Exception, *, is_training: bool) -> RunnerError:
    """Returns the error for a failed decomposition. PyTorch fails if a model mutates a tensor that is no buffer."""
    if "is mutated in the forward method" not in str(error):
        return ModelError(f"PyTorch could not decompose the model's graph: {summarize(error)}")
    if is_training:
        return UsageError(
            "The model is in training mode, and updates a tensor that it keeps.\nCall model.eval() before compiling it."
        )
    return ModelError(
        "The model changes a tensor that it keeps in place, in a way that cannot be kept as state.\n"
        "Take it as an input instead, or work on a clone."
    )


def _name(target: str | None) -> str:
    return (target or "").removeprefix("model.")


def _is_random(node: Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    named = arguments(node)
    return all(named.get(switch, True) not in (0, False) for switch in ("dropout_p", "train", "training"))


def _check_is_static(node: Node) -> None:
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        if node.target.name() not in ("cond", "while_loop"):
            remedy = "\nUse scaled_dot_product_attention with a mask." if "attention" in node.target.name() else ""
            raise ModelError(f"The model uses {describe(node)}, which tankrun cannot compile.{remedy}")
        raise ModelError(
            f"The model loops on its data, branches on a size, or its branches' shapes differ ({describe(node)}).\n"
            "Use torch.where, or compile each branch as a model of its own."
        )
    if is_data_dependent(node):
        raise ModelError(
            f"A size or a Python number in the model depends on its data ({describe(node)}).\n"
            "Select with a mask, nonzero, repeat_interleave or unique, and keep floats in tensors."
        )
