from unittest import mock

import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from runner.ops import winograd
from runner.targets.cpu import LEVELS
from tests.support import Lambda, check_kernels, vector_units


@given(
    st.sampled_from([2, 4]), st.integers(1, 2), st.integers(2, 21), st.integers(1, 35), st.integers(3, 14),
    st.integers(3, 14), st.tuples(st.integers(0, 2), st.integers(0, 2)), vector_units,
)  # fmt: skip
@example(4, 1, 64, 48, 28, 27, (1, 1), LEVELS["x86-64-v3"].vector_unit)
def test_winograd(block, batch, channels, filters, height, width, padding, unit):
    layer, x = nn.Conv2d(channels, filters, 3, padding=padding), torch.randn(batch, channels, height, width)
    model = Lambda(lambda m, x, skip: (m.layer(x) + skip.permute(0, 3, 1, 2)).relu(), layer=layer)
    skip = torch.randn(layer(x).permute(0, 2, 3, 1).shape)
    with mock.patch.object(winograd, "cheapest_block", return_value=block):
        check_kernels(model, (x, skip), ["WinogradInput", "Convolution", "WinogradOutput"], unit)
