"""Defines the ops that tell the passes how a model came quantized. Each returns its first operand's values."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


@torch.library.custom_op("tankrun::quantized_activation", mutates_args=())
def _activation(values: Tensor, source: Tensor, qparams: Tensor) -> Tensor:
    """Says that the values are `source`, rounded to codes from 0 to 255 with this scale and this zero point."""
    return values.clone(memory_format=torch.contiguous_format)


@torch.library.custom_op("tankrun::quantized_weight", mutates_args=())
def _weight(values: Tensor, scales: Tensor, offsets: Tensor | None, axis: int) -> Tensor:
    """Says that the values are (codes + offsets) * scales, with codes from -128 to 127.

    The scales and the offsets are one number, or one for each position along the axis.
    """
    return values.clone(memory_format=torch.contiguous_format)


for _marker in (_activation, _weight):
    _marker.register_fake(lambda values, *_: values.new_empty(values.shape))

ACTIVATION, WEIGHT = torch.ops.tankrun.quantized_activation.default, torch.ops.tankrun.quantized_weight.default
mark_activation: Callable[[Tensor, Tensor, Tensor], Tensor] = ACTIVATION
mark_weight: Callable[[Tensor, Tensor, Tensor | None, int], Tensor] = WEIGHT
