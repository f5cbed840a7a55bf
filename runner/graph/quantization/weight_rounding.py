"""Chooses the codes and the scales of a weight that is quantized in blocks. See `graph.ops.blocks` for the format.

With four bits, each block's scale is searched for. If there are sample inputs, the weight is then rounded by GPTQ's
method (Frantar et al., 2022): one column at a time, with the columns that are still to come changed to make up for its
error in the layer's output. Eight bits need that only where some samples are far larger than the rest. A sequence's
first token is so in a few layers of most language models, and it magnifies their rounding errors as much.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from runner.graph.ops.blocks import MAX_CODE
from runner.graph.ops.hadamard import BLOCK, rotated

_RANGES = {4: (-8, 7), 8: (-MAX_CODE, MAX_CODE)}
# A candidate scale maps a block's largest value to one of these codes. Those beyond the range clip it.
_PEAK_CODES = (-8.0, -8.5, -9.0, -9.6, -7.5, 7.0, 7.6)
# Columns make up only for the errors of others among this many, which bounds the work for a wide layer.
_GROUP = 2048
_LAZY_COLUMNS = 32
# This fraction of a typical input's energy is added in every direction, so that a small sample is not trusted too far.
_DAMPING = 0.2
# A sample that is this many times the typical one is an outlier. With four bits, it counts as no larger than that.
_LARGEST_SAMPLE = 4
_ELEMENTS_AT_ONCE = 2**18


@dataclass(frozen=True)
class QuantizedWeight:
    codes: torch.Tensor
    scales: torch.Tensor
    """The scales are float32 values that bfloat16 holds exactly."""
    bits: int


def quantize(weight: torch.Tensor, bits: int, inputs: torch.Tensor | None = None) -> QuantizedWeight:
    """Quantizes a weight of [N, K]. `inputs`, of [samples, K], are what the layer is typically given."""
    weight = rotated(weight.float())
    if inputs is not None and (samples := _samples_to_suit(inputs, bits)) is not None:
        pairs = zip(weight.split(_GROUP, 1), rotated(samples).split(_GROUP, 1), strict=True)
        parts, axis = [_compensated(*pair, bits) for pair in pairs], 1
    else:
        parts, axis = [_rounded(rows, bits) for rows in weight.split(max(1, _ELEMENTS_AT_ONCE // weight.shape[1]))], 0
    codes, scales = (torch.cat(tensors, axis) for tensors in zip(*parts, strict=True))
    return QuantizedWeight(codes, scales, bits)


def _samples_to_suit(inputs: torch.Tensor, bits: int) -> torch.Tensor | None:
    """Returns the samples for GPTQ's method, or None if the weight is better rounded to the nearest codes."""
    if not inputs.isfinite().all():
        return None
    norms: torch.Tensor = inputs.norm(dim=1, keepdim=True)
    if bits == 8:
        return inputs if norms.max() > _LARGEST_SAMPLE * norms.median() else None
    return inputs * (norms.median() * _LARGEST_SAMPLE / norms).nan_to_num(1).clamp_max(1)


def _rounded(weight: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = weight.unflatten(1, (-1, BLOCK))
    scales = _best_scales(blocks, torch.ones(()), bits)
    return (blocks / scales[..., None]).round_().clamp_(*_RANGES[bits]).flatten(1).to(torch.int8), scales


def _best_scales(blocks: torch.Tensor, importance: torch.Tensor, bits: int) -> torch.Tensor:
    """Returns the candidate scale with the least weighted error for each block, refined by least squares."""
    if bits == 8:  # With so many codes, clipping gains nothing.
        return _storable(blocks.abs().amax(2) / MAX_CODE)
    low, high = blocks.amin(2), blocks.amax(2)
    peaks, weighted = torch.where(high > -low, high, low), blocks * importance
    best, best_gain = peaks, torch.full_like(peaks, -1)
    for code in _PEAK_CODES:
        codes = (blocks * (code / _storable(peaks))[..., None]).round_().clamp_(*_RANGES[bits])
        overlap, energy = (codes * weighted).sum(2), (codes.square_() * importance).sum(2).clamp_min(1e-30)
        gain = overlap.square() / energy
        best, best_gain = torch.where(gain > best_gain, overlap / energy, best), torch.maximum(gain, best_gain)
    return _storable(best)


def _storable(scales: torch.Tensor) -> torch.Tensor:
    """Rounds scales to bfloat16. That of a block of zeros becomes the smallest that can be divided by."""
    return torch.where(scales.abs() < 1e-30, 1e-30, scales).bfloat16().float()


def _compensated(weight: torch.Tensor, inputs: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    hessian = (inputs.T @ inputs).double()
    hessian /= hessian.diagonal().mean().clamp_min(1e-30)
    hessian.diagonal().add_(_DAMPING * hessian.diagonal().median() + 1e-4)
    importance = hessian.diagonal().float()
    chunks = weight.unflatten(1, (-1, BLOCK)).split(max(1, _ELEMENTS_AT_ONCE // weight.shape[1]))
    scales = torch.cat([_best_scales(rows, importance.view(-1, BLOCK), bits) for rows in chunks])

    # The columns that matter most go first, while the most others are left to make up for them. Row k of the inverse
    # Hessian's upper Cholesky factor says how, and that factor is the inverse of the one from the reversed order.
    order = importance.argsort(descending=True, stable=True)
    factor = torch.linalg.cholesky(hessian[order.flip(0)][:, order.flip(0)]).flip(0, 1).float()
    factor = torch.linalg.solve_triangular(factor, torch.eye(len(order)), upper=True)
    factor /= factor.diagonal()[:, None].clone()
    columns, by_block = weight.T[order].contiguous(), scales.T.contiguous()
    codes, blocks = torch.empty(columns.shape, dtype=torch.int8), (order // BLOCK).tolist()
    for start in range(0, len(columns), _LAZY_COLUMNS):
        stop = start + _LAZY_COLUMNS
        for k in range(start, stop):  # Each column is left holding its own error.
            column, scale = columns[k].addmv_(columns[start:k].T, factor[start:k, k], alpha=-1), by_block[blocks[k]]
            codes[k] = rounded = (column / scale).round_().clamp_(*_RANGES[bits])
            column.addcmul_(rounded, scale, value=-1)
        columns[stop:].addmm_(factor[start:stop, stop:].T, columns[start:stop], alpha=-1)
    return codes[order.argsort()].T.contiguous(), scales
