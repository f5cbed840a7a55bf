import itertools

import torch
from torch import nn

from tests.support import AVX2, check_kernels, check_shapes, each_unit, rewritten, with_statistics

IMAGES = list(itertools.product((1, 2), range(1, 76), range(9, 16), range(9, 16)))


def depthwise(image, size, stride, padding, dilation):
    channels = image[1]
    layer = nn.Conv2d(channels, channels, size, stride, padding, dilation, groups=channels)
    model = nn.Sequential(layer, with_statistics(nn.BatchNorm2d(channels)), nn.ReLU6())
    return model, torch.randn(image)


@each_unit
def test_depthwise(unit):
    choices = IMAGES, range(1, 6), range(1, 4), range(5), (1, 2)
    examples = [
        ((1, 144, 28, 28), 3, 1, 1, 1, AVX2),
        ((1, 5, 9, 9), 2, 1, 4, 1, AVX2),  # Windows that see only padding.
    ]
    check_shapes(depthwise, choices, examples, ["Depthwise"], unit)


def max_pool(image, size, stride, padding, dilation, ceil_mode):
    x = torch.randn(image) - 3
    x[0, 0, 4, 4] = torch.nan
    return nn.MaxPool2d(size, stride, padding, dilation, ceil_mode=ceil_mode), x


@each_unit
def test_max_pool(unit):
    choices = IMAGES, range(2, 5), range(1, 4), (0, 1), (1, 2), (False, True)
    examples = [
        ((1, 64, 56, 56), 3, 2, 1, 1, True, AVX2),
    ]
    check_shapes(max_pool, choices, examples, ["MaxPool"], unit)


def test_a_models_own_uneven_padding_goes_into_the_window():
    model, x = (
        nn.Sequential(nn.ZeroPad2d((0, 1, 2, 0)), nn.Conv2d(9, 9, 3, 2, (0, 1), groups=9)),
        torch.randn(2, 9, 8, 7),
    )
    assert "constant_pad_nd" not in rewritten(model, x).others
    check_kernels(model, (x,), ["Depthwise"], AVX2)
