"""Translates the ops whose results have a size that depends on their inputs' values."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from runner.frontend import selecting
from runner.frontend.onnx.ops.table import op
from runner.frontend.onnx.sites import Site
from runner.graph.ops.opaque import permuted


@op("NonZero")
def nonzero(x: Tensor, *, site: Site) -> Tensor:
    x = torch.atleast_1d(x)
    return permuted(site.select("nonzero", [x], lambda count: [(count, x.dim())])[0], (1, 0))


@op("Compress", folds=False)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None, site: Site) -> Tensor:
    return (x.flatten() if axis is None else x).index_select(axis or 0, nonzero(condition, site=site)[0])


@op("Unique", folds=False)
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1, site: Site) -> list[Tensor]:
    return selecting.unique(site.found, site.path, x, axis, is_sorted=bool(sorted))


@op("NonMaxSuppression", folds=False)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor | None = None,
    overlap: Tensor | None = None,
    threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
    site: Site,
) -> Tensor:
    if center_point_box:
        centres, halves = boxes[..., :2], boxes[..., 2:] / 2
        boxes = torch.cat([centres - halves, centres + halves], -1)
    pairs = zip((limit, overlap, threshold), (0, 0.0, -math.inf), strict=True)
    settings = [torch.full((), default) if given is None else given for given, default in pairs]
    return site.select("non_max_suppression", [boxes, scores, *settings], lambda count: [(count, 3)])[0]
