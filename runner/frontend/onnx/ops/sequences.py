"""Translates sequences of tensors, which exporters write for Python's lists. A length must be known while tracing."""

from __future__ import annotations

import torch
from torch import Tensor

from runner.frontend.onnx.ops.table import op
from runner.frontend.onnx.values import OnnxSequence, OnnxValue, torch_dtype
from runner.graph.ops.opaque import narrowed


@op("SequenceEmpty", folds=False)
def empty(*, dtype: int = 1) -> OnnxSequence:
    return OnnxSequence(torch_dtype(dtype), items=())


@op("SequenceConstruct", folds=False)
def construct(*items: OnnxValue) -> OnnxSequence:
    return OnnxSequence(items[0].dtype, items=items)


@op("SequenceLength", folds=False)
def length(sequence: OnnxSequence) -> OnnxValue:
    return OnnxValue.of_items([len(sequence.items)], [])


@op("SequenceAt", folds=False)
def item_at(sequence: OnnxSequence, position: OnnxValue) -> OnnxValue | Tensor:
    if position.is_knowable and not position.varies:
        return sequence.items[int(position.assumed.item())]
    return torch.stack([item.tensor for item in sequence.items])[position.tensor.reshape(1)][0]


@op("SequenceInsert", folds=False)
def insert(sequence: OnnxSequence, item: OnnxValue, position: int | None = None) -> OnnxSequence:
    items = [*sequence.items]
    items.insert(len(items) if position is None else int(position), item)
    return construct(*items)


@op("SequenceErase", folds=False)
def erase(sequence: OnnxSequence, position: int = -1) -> OnnxSequence:
    items = [*sequence.items]
    del items[int(position)]
    return OnnxSequence(sequence.dtype, items=tuple(items))


@op("SplitToSequence", folds=False)
def split(x: Tensor, sizes: OnnxValue | None = None, *, axis: int = 0, keepdims: int = 1) -> OnnxSequence:
    if sizes and sizes.shape:
        lengths = sizes.known.tolist()
    else:
        most = sizes.known.item() if sizes else 1
        whole = int((x.shape[axis] + most - 1) // most) - 1
        lengths = [most] * whole + [x.shape[axis] - most * whole] * (whole >= 0)
    torch._check(sum(lengths) == x.shape[axis])
    parts = (narrowed(x, axis, sum(lengths[:n]), size) for n, size in enumerate(lengths))
    items = (part if sizes or keepdims else part.select(axis, 0) for part in parts)
    return OnnxSequence(x.dtype, items=tuple(map(OnnxValue.of_tensor, items)))


@op("ConcatFromSequence", folds=False)
def concatenate(sequence: OnnxSequence, *, axis: int, new_axis: int = 0) -> Tensor:
    return (torch.stack if new_axis else torch.cat)([item.tensor for item in sequence.items], axis)
