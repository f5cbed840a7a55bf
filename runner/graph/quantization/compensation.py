"""Rounds int8 weights so that their errors cancel in the layer's output, given a summary of the layer's input.

GPTQ's method (Frantar et al., 2022) rounds one column of a weight at a time, and changes the remaining columns to make
up for the error. It needs the input's Hessian, which is too large for a quantization file. But most of what it gains
comes from the input's few principal components, `C`, so the Hessian is taken to be `I + C.T @ C`. All that the later
columns must then know of a filter's errors so far is their product with `C`.
"""

from __future__ import annotations

import torch
from torch._subclasses.fake_tensor import FakeTensor

# These many columns are rounded at once, and only later ones make up for their errors.
_COLUMNS = 8
# A weight moves by less than half a step, so its code is one of the two nearest. `limited_scales` relies on that.
_MAX_SHIFT = 0.49
_POWER_ITERATIONS = 4


def principal_components(rows: torch.Tensor, count: int) -> torch.Tensor:
    """Returns `C` for the rows that a weight multiplies. Each component's length is relative to the rest's energy."""
    rows = rows / rows.abs().max().clamp_min(1e-30)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        _, sizes, directions = torch.svd_lowrank(rows, 2 * count, _POWER_ITERATIONS)
    energy, sizes = rows.square().sum(), sizes[:count]
    rest = (energy - sizes.square().sum()).clamp_min(1e-3 * energy + 1e-30) / rows.shape[1]
    components: torch.Tensor = (directions[:, :count] * sizes / rest.sqrt()).T
    return components


def shifted(weight: torch.Tensor, scales: torch.Tensor, components: torch.Tensor) -> torch.Tensor:
    """Returns the weight with each value on the step that it should be rounded to."""
    if isinstance(weight, FakeTensor):
        return weight
    # Each choice changes the later ones. In float64, they do not depend on the order in which a processor sums.
    steps = torch.where(scales == 0, 1, scales)[:, None]
    columns, blocks = (weight.flatten(1) / steps).T.double().split(_COLUMNS), components.T.double().split(_COLUMNS)
    # This is the Hessian of the columns from each block on, within the span of the components.
    remaining = torch.stack([block.T @ block for block in blocks]).flip(0).cumsum(0).flip(0)
    inverses = torch.linalg.inv(remaining + torch.eye(len(components)))
    errors, codes = torch.zeros(len(components), len(weight), dtype=torch.float64), []
    for exact, block, inverse in zip(columns, blocks, inverses, strict=True):
        codes.append((exact - (block @ inverse @ errors).clamp_(-_MAX_SHIFT, _MAX_SHIFT)).round_())
        errors.addmm_(block.T, codes[-1] - exact)
    return (torch.cat(codes).T.to(weight.dtype) * steps).reshape(weight.shape)
