import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import runner
from tests.support import AVX2, AVX512, NEON, SSE, Lambda, check_kernels, check_shapes, each_unit, with_statistics

ACTIVATIONS = [nn.Identity(), nn.ReLU(), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Tanh(), nn.ReLU6()]
BOOLEANS = (False, True)


def linear(M, N, K, bias, activation, residual):
    model = Lambda(
        lambda m, x, skip: m.activation(m.layer(x)) + skip if residual else m.activation(m.layer(x)),
        layer=nn.Linear(K, N, bias),
        activation=activation,
    )
    return model, torch.randn(M, K), torch.randn(M, N)


@each_unit
def test_linear(unit):
    choices = range(1, 71), range(1, 101), range(1, 91), BOOLEANS, ACTIVATIONS, BOOLEANS
    examples = [
        (1, 1000, 33, True, nn.ReLU(), False, AVX2),  # One row, in wide tiles.
        (1, 1, 1, False, nn.Identity(), True, AVX512),
        (2, 77, 5, True, nn.GELU(), True, SSE),
        (197, 70, 1600, True, nn.GELU(), True, AVX2),  # K blocks, and tasks both ways.
        (29, 50, 1543, True, nn.SiLU(), True, AVX512),  # A prime K, too long for one block.
        (29, 83, 1024, True, nn.ReLU(), True, AVX512),  # Rows in one cache set, and so in low, wide tiles.
        (23, 35, 1540, False, nn.Hardswish(), False, NEON),
    ]
    check_shapes(linear, choices, examples, ["Linear"], unit)


def pairs(low, high):
    return list(itertools.product(range(low, high + 1), repeat=2))


def convolution(batch, groups, channels, filters, image, size, stride, padding, dilation, activation):
    layer = nn.Conv2d(groups * channels, groups * filters, size, stride, padding, dilation, groups)
    model = Lambda(
        lambda m, x, skip: m.activation(m.norm(m.layer(x)) + skip.permute(0, 3, 1, 2)),
        layer=layer,
        norm=with_statistics(nn.BatchNorm2d(groups * filters)),
        activation=activation,
    )
    x = torch.randn(batch, groups * channels, *image)
    skip = torch.randn(layer(x).permute(0, 2, 3, 1).shape)
    return model, x, skip


@each_unit
def test_convolution(unit):
    choices = (
        (1, 2), (1, 1, 2, 3), range(2, 12), range(1, 38), pairs(9, 20), pairs(1, 4), pairs(1, 3), pairs(0, 3),
        pairs(1, 2), ACTIVATIONS,
    )  # fmt: skip
    examples = [
        (1, 1, 3, 64, (40, 36), (7, 7), (2, 2), (3, 3), (1, 1), nn.ReLU(), AVX2),  # A stem.
        (2, 1, 40, 24, (9, 9), (1, 1), (1, 1), (0, 0), (1, 1), nn.ReLU(), AVX512),
        (1, 1, 300, 20, (9, 9), (3, 3), (2, 2), (1, 1), (1, 1), nn.Identity(), SSE),  # Runs longer than a K block.
        (1, 1, 120, 20, (9, 9), (3, 3), (1, 1), (0, 0), (2, 2), nn.Identity(), NEON),  # Several runs in a block.
        (1, 1, 3, 33, (32, 32), (16, 16), (16, 16), (0, 0), (1, 1), nn.Identity(), AVX2),  # Patches.
    ]
    check_shapes(convolution, choices, examples, ["Convolution"], unit, enable_img2col_transform=True)


def test_convolution_of_a_sequence():
    model = nn.Sequential(nn.Conv1d(5, 19, 4, stride=2, padding=3, dilation=2), nn.GELU())
    check_kernels(model, (torch.randn(2, 5, 31),), ["Convolution"], AVX2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_weights_are_widened_exactly(dtype):
    layer, x = nn.Linear(70, 37), torch.randn(9, 70).bfloat16().float()  # Some processors round the input too.
    expected = F.linear(x, layer.weight.to(dtype).float(), layer.bias)
    torch.testing.assert_close(runner.compile(layer, (x,), dtype=dtype)(x), expected)
