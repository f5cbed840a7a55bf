import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from runner.targets.cpu import LEVELS
from tests.support import check_kernels, rewritten, vector_units, with_statistics

AVX2 = LEVELS["x86-64-v3"].vector_unit
images = st.tuples(st.integers(1, 2), st.integers(1, 75), st.integers(9, 15), st.integers(9, 15))


@given(images, st.integers(1, 5), st.integers(1, 3), st.integers(0, 4), st.integers(1, 2), vector_units)
@example((1, 144, 28, 28), 3, 1, 1, 1, AVX2)
@example((1, 5, 9, 9), 2, 1, 4, 1, AVX2)  # Windows that see only padding.
def test_depthwise(image, size, stride, padding, dilation, unit):
    channels = image[1]
    layer = nn.Conv2d(channels, channels, size, stride, padding, dilation, groups=channels)
    model = nn.Sequential(layer, with_statistics(nn.BatchNorm2d(channels)), nn.ReLU6())
    check_kernels(model, (torch.randn(image),), ["Depthwise"], unit)


@given(images, st.integers(2, 4), st.integers(1, 3), st.integers(0, 1), st.integers(1, 2), st.booleans(), vector_units)
@example((1, 64, 56, 56), 3, 2, 1, 1, True, AVX2)
def test_max_pool(image, size, stride, padding, dilation, ceil_mode, unit):
    x = torch.randn(image) - 3
    x[0, 0, 4, 4] = torch.nan
    check_kernels(nn.MaxPool2d(size, stride, padding, dilation, ceil_mode=ceil_mode), (x,), ["MaxPool"], unit)


def test_a_models_own_uneven_padding_goes_into_the_window():
    model, x = (
        nn.Sequential(nn.ZeroPad2d((0, 1, 2, 0)), nn.Conv2d(9, 9, 3, 2, (0, 1), groups=9)),
        torch.randn(2, 9, 8, 7),
    )
    assert "constant_pad_nd" not in rewritten(model, x).others
    check_kernels(model, (x,), ["Depthwise"], AVX2)
