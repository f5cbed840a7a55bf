import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from runner.targets.cpu import LEVELS
from tests.support import check_kernels, vector_units


@given(st.integers(1, 40), st.lists(st.integers(3, 70), min_size=1, max_size=2), st.booleans(), vector_units)
@example(130, [384], True, LEVELS["x86-64-v3"].vector_unit)
def test_layer_norm(rows, axes, affine, unit):
    norm = nn.LayerNorm(axes, elementwise_affine=affine)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    # A mean far from zero would expose a variance taken as E[x*x] - E[x]*E[x].
    check_kernels(norm, (torch.randn(rows, *axes) + 30,), ["LayerNorm"], unit)


@pytest.mark.parametrize(
    ("groups", "shape"), [(3, (2, 6, 5, 7)), pytest.param(1, (1, 1, 2**24 + 1), marks=pytest.mark.thorough)]
)
def test_group_norm(groups, shape):
    norm = nn.GroupNorm(groups, shape[1], affine=len(shape) == 4)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    check_kernels(norm, (torch.randn(shape) + 3,), ["LayerNorm"], LEVELS["x86-64-v3"].vector_unit)
