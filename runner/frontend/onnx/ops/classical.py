"""Translates some of the ops for classical machine learning, which are in the domain `ai.onnx.ml`."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from runner.core.interface.arrays import Array
from runner.frontend.onnx.ops.table import op
from runner.frontend.onnx.values import Untranslatable, constant

# A node's mode is the position of its test here. The mode after these tests for membership of a set.
_TESTS = (torch.le, torch.lt, torch.ge, torch.gt, torch.eq, torch.ne)
_AVERAGE, _SUM = 0, 1


@op("ai.onnx.ml.ArrayFeatureExtractor", folds=False)
def extract(x: Tensor, columns: Tensor) -> Tensor:
    rows: Tensor = torch.atleast_2d(x)
    return rows.index_select(-1, columns.flatten())


@op("ai.onnx.ml.Binarizer", folds=False)
def binarize(x: Tensor, *, threshold: float = 0) -> Tensor:
    return (x > threshold).to(x.dtype)


@op("ai.onnx.ml.Scaler", folds=False)
def standardize(x: Tensor, *, offset: list[float], scale: list[float]) -> Tensor:
    return (x.float() - torch.tensor(offset)) * torch.tensor(scale)


@op("ai.onnx.ml.TreeEnsemble", folds=False)
def trees(
    x: Tensor,
    *,
    tree_roots: list[int],
    nodes_featureids: list[int],
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_truenodeids: list[int],
    nodes_trueleafs: list[int],
    nodes_falsenodeids: list[int],
    nodes_falseleafs: list[int],
    leaf_targetids: list[int],
    leaf_weights: Array,
    n_targets: int,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    membership_values: Array | None = None,
    nodes_hitrates: Array | None = None,
    aggregate_function: int = _SUM,
    post_transform: int = 0,
) -> Tensor:
    """Walks down all trees at once, one level in each step. The leaves are numbered after the other nodes."""
    if aggregate_function not in (_AVERAGE, _SUM) or post_transform > 2:
        raise Untranslatable("this way of combining the trees has no translation")
    count = len(nodes_featureids)
    children = np.add([nodes_falsenodeids, nodes_truenodeids], np.multiply([nodes_falseleafs, nodes_trueleafs], count))
    at, level = torch.tensor(tree_roots).expand(x.shape[0], -1), np.array(tree_roots)
    for _ in range(count):
        node = at.clamp(max=count - 1)
        feature, split = x.gather(1, torch.tensor(nodes_featureids)[node]), constant(nodes_splits, x.dtype)[node]
        modes, tests = constant(nodes_modes, torch.int64)[node], []
        for mode in np.unique(nodes_modes).tolist():
            if mode < len(_TESTS):
                holds = _TESTS[mode](feature, split)
            else:
                holds = (feature[..., None] == constant(_sets(nodes_modes, membership_values), x.dtype)[node]).any(-1)
            tests.append((modes == mode) & holds)
        if_missing = torch.tensor([*nodes_missing_value_tracks_true] or [0] * count)[node] > 0
        is_true = functools.reduce(torch.logical_or, tests) | (feature.isnan() & if_missing)
        at = torch.where(at < count, constant(children.reshape(-1), torch.int64)[is_true * count + node], at)
        level = np.unique(children[:, level])
        if not len(level := level[level < count]):
            break
    scores = leaf_weights[:, None] * (np.array(leaf_targetids)[:, None] == np.arange(n_targets))
    total = constant(scores, x.dtype)[at - count].sum(1) / (len(tree_roots) if aggregate_function == _AVERAGE else 1)
    return (total, total.softmax(-1), total.sigmoid())[post_transform]


def _sets(modes: Array, members: Array | None) -> Array:
    """Returns each node's set as a row that NaN fills up. In `members`, a NaN ends each set."""
    assert members is not None
    groups = np.split(members, np.flatnonzero(np.isnan(members)) + 1)
    table = np.full((len(modes), max(map(len, groups))), np.nan, members.dtype)
    for node, group in zip(np.flatnonzero(modes == len(_TESTS)), groups, strict=False):
        table[node, : len(group)] = group
    return table
