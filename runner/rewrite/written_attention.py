"""Recognises attention written out op by op."""

from __future__ import annotations

from torch.fx import Graph


def recognize(graph: Graph) -> None:
    pass
