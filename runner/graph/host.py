"""Defines the op that stands in a traced graph for a step of host code. `graph.stages` splits the graph at it.

A branch or a loop is traced once, in line, between markers: `if`, `else` and `end`, or `loop` and `end`. The inputs of
`else` and `end` are the outputs of the body before them. The results of `loop` are the inputs of its body.
An op's name may be followed by a colon and the step's label.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental import _config as shape_config

ELSE, END = "else", "end"
FOUND = "found_sizes"
"""The trace has an extra input with this prefix for each size that depends on data. Its length is one more than
that size, which may be 0, because PyTorch takes every dimension to be positive."""


@torch.library.custom_op("tankrun::on_host", mutates_args=())
def _on_host(op: str, inputs: Sequence[torch.Tensor], like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns tensors with the shapes and dtypes of `like`. It is only ever traced."""
    raise NotImplementedError


ON_HOST = torch.ops.tankrun.on_host.default

_on_host.register_fake(lambda op, inputs, like: [x.new_empty(x.shape) for x in like])
torch.fx.node.has_side_effect(ON_HOST)


def small_sizes(are_allowed: bool) -> AbstractContextManager[Any]:
    """Returns a context in which PyTorch's ops do not take a size to be at least 2, and do not branch on that."""
    context: AbstractContextManager[Any] = shape_config.patch(backed_size_oblivious=are_allowed)  # type: ignore[attr-defined]
    return context


def is_staged(graph: Graph) -> bool:
    return bool(graph.find_nodes(op="call_function", target=ON_HOST))


def is_found_size(node: Node) -> bool:
    return node.op == "placeholder" and node.name.startswith(FOUND)
