"""Computes a hash of a graph that is the same in every process."""

from __future__ import annotations

import hashlib
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.node import map_aggregate

from runner.graph.nodes import module_of


def graph_digest(module: GraphModule) -> str:
    """Hashes every op, argument, shape, dtype and module path, including nested graphs, but no weight's values."""
    digest = hashlib.sha256()
    for path, submodule in module.named_modules():
        if isinstance(submodule, GraphModule):
            for node in submodule.graph.nodes:
                target = getattr(node.target, "__qualname__", node.target)
                fields = (path, node.op, node.name, target, node.args, node.kwargs, node.meta.get("val"))
                digest.update(repr(map_aggregate((*fields, module_of(node)), _describe)).encode())
    return digest.hexdigest()


def _describe(item: Any) -> str:
    if isinstance(item, torch.Tensor):
        return f"{item.dtype}{list(item.shape)}{list(item.stride())}"
    return repr(item)
