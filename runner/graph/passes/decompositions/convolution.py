"""Decomposes convolutions and batch norm into the forms that tankrun's kernels take."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.graph.nodes import aten
from runner.graph.ops import opaque
from runner.graph.passes.decompositions.registry import LATE, replaces


@replaces(aten._native_batch_norm_legit_no_training.default)
def _batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, _: float, epsilon: float
) -> tuple[Tensor, ...]:
    """Computes batch norm as one constant scale and one constant shift, which can be folded into a convolution."""
    wide = torch.promote_types(x.dtype, torch.float32)
    scale = torch.rsqrt(variance.to(wide) + epsilon) * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    per_channel = (-1,) + (1,) * (x.dim() - 2)
    return (x * scale.view(per_channel) + shift.view(per_channel)).to(x.dtype), x.new_empty(0), x.new_empty(0)


@replaces(aten.convolution.default)
def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    """Computes an ordinary convolution for each phase of the stride, and interleaves their results.

    IREE cannot lower some grouped transposed convolutions, and in the rest it multiplies by the zeros that it inserts
    between the pixels.
    """
    if not transposed:
        return NotImplemented
    rank = x.dim() - 2
    geometry = [[*values] * (rank // len(values)) for values in (stride, padding, dilation, output_padding)]
    kept = []
    weight = weight.unflatten(0, (groups, -1))
    for axis, (step, margin, spacing, extra) in enumerate(zip(*geometry, strict=True)):
        taps = weight.movedim(3, -1)
        span = (taps.shape[-1] - 1) * spacing + 1
        taps = functional.pad(taps[..., None], (0, spacing - 1)).flatten(-2)[..., :span]
        length = span + max(extra - margin, 0)
        weight = functional.pad(taps, (0, length + -length % step - span)).unflatten(-1, (-1, step)).flip(-2)
        kept.append((margin, (x.shape[2 + axis] - 1) * step + span + extra - margin))

    # This turns [group, channel, filter, tap, phase, ...] into [(group, phases, filter), channel, taps].
    weight = weight.permute(0, *range(4, 4 + 2 * rank, 2), 2, 1, *range(3, 3 + 2 * rank, 2)).flatten(0, 1 + rank)
    overlaps = [size - 1 for size in weight.shape[2:]]
    phases = opaque.moved(opaque.convolved(x, weight, None, [1] * rank, overlaps, [1] * rank, groups), 1, -1)
    # The kernels keep images channels-last. There, interleaving the phases of the last axis moves nothing.
    (batch, *sides, channels), steps = phases.shape, geometry[0]
    order = (axis for n in range(1, 1 + rank) for axis in (n, n + rank + 1))
    result = opaque.permuted(opaque.reshaped(phases, (batch, *sides, groups, *steps, -1)), (0, *order, rank + 1, -1))
    result = opaque.reshaped(result, (batch, *map(operator.mul, sides, steps), channels // math.prod(steps)))
    for axis, (start, stop) in enumerate(kept, 1):
        torch._check(stop > start)
        result = opaque.narrowed(result, axis, start, stop - start)
    return opaque.moved(result if bias is None else result + bias, -1, 1).contiguous()


def is_one_short_window(size: int, taps: int, stride: int, dilation: int) -> bool:
    """Returns whether a padded axis holds just one window, which ends before the axis. IREE cannot compile that."""
    slack = size - dilation * (taps - 1) - 1
    return isinstance(slack, int) and 0 < slack < stride


@replaces(aten.convolution.default, table=LATE)
def _without_unread_ends(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    *rest: Any,
) -> Any:
    """Pads the image, and cuts off what the only window along an axis does not reach."""
    rank = x.dim() - 2
    stride, padding, dilation = ([*values] * (rank // len(values)) for values in (stride, padding, dilation))
    sizes = (size + 2 * margin for size, margin in zip(x.shape[2:], padding, strict=True))
    short = [*map(is_one_short_window, sizes, weight.shape[2:], stride, dilation)]
    if not any(short):
        return NotImplemented
    x = functional.pad(x, [margin for margin in reversed(padding) for _ in range(2)])
    for axis in itertools.compress(range(rank), short):
        x = x.narrow(2 + axis, 0, dilation[axis] * (weight.shape[2 + axis] - 1) + 1)
    return aten.convolution(x, weight, bias, stride, [0] * rank, dilation, *rest)
