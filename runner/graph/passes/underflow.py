"""Computes logarithms of probabilities that are too small for a normal float32.

IREE's CPU code flushes any number under 1.2e-38 to zero, so its logarithm is minus infinity. PyTorch keeps such
denormal numbers down to 1.4e-45. So the logarithm of a softmax, an exponential or a sigmoid is computed without forming
that number, and is rounded as the number would have been.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from runner.graph.edit import apply
from runner.graph.nodes import aten, is_constant, is_float32, operand, shape
from runner.graph.passes.corrections import traced

_LIMITS = torch.finfo(torch.float32)
_LOG_MIN_NORMAL, _LOG_MIN_DENORMAL = math.log(_LIMITS.tiny), math.log(_LIMITS.tiny * _LIMITS.eps)
_BASES = {aten.log.default: math.e, aten.log2.default: 2, aten.log10.default: 10}


def fuse_logarithms(graph: Graph) -> None:
    apply(graph, _BASES, _fused)


def _fused(node: Node) -> Node | None:
    source = operand(node)
    if source.target not in _LOGARITHMS or is_constant(node):
        return None
    if not is_float32(source, operand(source)) or not shape(node):
        return None
    natural, base = _LOGARITHMS[source.target], _BASES[node.target]  # type: ignore[index]
    return traced(node, lambda *args: natural(*args) / math.log(base), source.args)


def _rounded(exponent: Tensor, divisor: Tensor) -> Tensor:
    """Returns log(exp(exponent) / divisor), as if the exponential and the quotient were each rounded to float32.

    The rounding uses the fact that every denormal number is a whole multiple of the smallest one.
    """
    exact, multiple = exponent - divisor.log(), ((exponent - _LOG_MIN_DENORMAL).exp().round() / divisor).round()
    return torch.where(exact < _LOG_MIN_NORMAL, multiple.log() + _LOG_MIN_DENORMAL, exact)


def _of_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = x - x.amax(dim, keepdim=True)
    return _rounded(shifted, shifted.exp().sum(dim, keepdim=True))


def _of_exponential(x: Tensor) -> Tensor:
    return torch.where(x > math.log(_LIMITS.max), math.inf, _rounded(x, torch.ones(())))


def _of_sigmoid(x: Tensor) -> Tensor:
    """Returns log(sigmoid(x)). That is x for very negative x, until exp(-x) overflows and PyTorch's sigmoid is 0."""
    return torch.where(x < -math.log(_LIMITS.max), -math.inf, torch.where(x < -80, x, x.sigmoid().log()))


_LOGARITHMS: Mapping[Any, Callable[..., Tensor]] = {
    aten._softmax.default: _of_softmax,
    aten.exp.default: _of_exponential,
    aten.sigmoid.default: _of_sigmoid,
}
