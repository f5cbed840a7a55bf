import pytest
import torch
from torch import nn

from tests.support import AVX2, check_kernels, check_shapes, each_unit


def layer_norm(rows, axes, affine):
    norm = nn.LayerNorm(axes, elementwise_affine=affine)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    # A mean far from zero would expose a variance taken as E[x*x] - E[x]*E[x].
    return norm, torch.randn(rows, *axes) + 30


@each_unit
def test_layer_norm(unit):
    choices = range(1, 41), [*([n] for n in range(3, 300)), *([n, 73 - n] for n in range(3, 71))], (False, True)
    examples = [
        (130, [384], True, AVX2),
    ]
    check_shapes(layer_norm, choices, examples, ["LayerNorm"], unit)


@pytest.mark.parametrize(
    ("groups", "shape"), [(3, (2, 6, 5, 7)), pytest.param(1, (1, 1, 2**24 + 1), marks=pytest.mark.thorough)]
)
def test_group_norm(groups, shape):
    norm = nn.GroupNorm(groups, shape[1], affine=len(shape) == 4)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    check_kernels(norm, (torch.randn(shape) + 3,), ["LayerNorm"], AVX2)
