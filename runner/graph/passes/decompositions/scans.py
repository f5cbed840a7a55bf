"""Decomposes `cumprod`, `cummax`, `cummin` and `logcumsumexp`. The only scan that IREE has is `cumsum`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from runner.graph.nodes import aten
from runner.graph.passes.decompositions.registry import ALWAYS, replaces

_State = tuple[Tensor, ...]
_LEAST_DYNAMIC_ROUNDS = 16


def _scan(combine: Callable[[_State, _State], _State], state: _State, dim: int) -> _State:
    """Runs a Hillis-Steele scan: each round combines every element with one twice as far back as in the last round."""
    size = state[0].shape[dim] if state[0].dim() else 1
    if isinstance(size, torch.SymInt):
        return _dynamic_scan(combine, state, dim)
    for distance in (2**bit for bit in range(max(size - 1, 0).bit_length())):
        earlier, later = (tuple(x.narrow(dim, start, size - distance) for x in state) for start in (0, distance))
        pairs = zip(state, combine(earlier, later), strict=True)
        state = tuple(torch.cat([x.narrow(dim, 0, distance), combined], dim) for x, combined in pairs)
    return tuple(x.clone() for x in state)


def _dynamic_scan(combine: Callable[[_State, _State], _State], state: _State, dim: int) -> _State:
    """Scans an axis of any size up to a limit. It gathers, because a slice would also give the size a lower bound."""
    size: Any = state[0].shape[dim]
    rounds = max(_LEAST_DYNAMIC_ROUNDS, size.node.hint.bit_length() + 2)
    torch._check(size <= 2**rounds)
    positions, column = torch.arange(size), (-1, *[1] * (state[0].dim() - 1 - dim % state[0].dim()))
    for distance in (2**bit for bit in range(rounds)):
        earlier = tuple(x.index_select(dim, (positions - distance).clamp(min=0)) for x in state)
        pairs = zip(state, combine(earlier, state), strict=True)
        state = tuple(torch.where((positions >= distance).view(column), combined, x) for x, combined in pairs)
    return state


@replaces(aten.cumprod.default)
def _cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)
    return _scan(lambda a, b: (a[0] * b[0],), (x.to(dtype),), dim)[0]


@replaces(aten.logcumsumexp.default, aten._logcumsumexp.default)
def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return _scan(lambda a, b: (torch.logaddexp(a[0], b[0]),), (x,), dim)[0]


def _extreme(beats: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> _State:
    def combine(earlier: _State, later: _State) -> _State:
        is_later = beats(later[0], earlier[0]) | later[0].isnan()
        return tuple(torch.where(is_later, b, a) for a, b in zip(earlier, later, strict=True))

    return _scan(combine, (x, torch.ones_like(x, dtype=torch.int64).cumsum(dim) - 1), dim)


ALWAYS[aten.cummax.default] = functools.partial(_extreme, torch.ge)
ALWAYS[aten.cummin.default] = functools.partial(_extreme, torch.le)
