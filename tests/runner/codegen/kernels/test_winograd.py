import itertools

import torch
from torch import nn

from runner.graph.ops import winograd
from tests.support import AVX2, Lambda, check_shapes, each_unit


def convolution(batch, channels, filters, height, width, padding, dilation):
    layer = nn.Conv2d(channels, filters, 3, padding=padding, dilation=dilation)
    x = torch.randn(batch, channels, height + 2 * dilation[0], width + 2 * dilation[1])
    model = Lambda(lambda m, x, skip: (m.layer(x) + skip.permute(0, 3, 1, 2)).relu(), layer=layer)
    return model, x, torch.randn(layer(x).permute(0, 2, 3, 1).shape)


@each_unit
def test_winograd(unit, monkeypatch):
    """The number of filters decides between the two sizes of tile."""
    monkeypatch.setattr(winograd, "cheapest_block", lambda weight, *_, **__: (4, 2)[winograd.shape(weight)[0] % 2])
    paddings = list(itertools.product(range(3), repeat=2))
    choices = (1, 2), range(2, 22), range(1, 36), range(1, 13), range(1, 13), paddings, [(1, 1), (1, 2), (3, 2)]
    examples = [(1, 64, 48, 26, 25, (1, 1), (1, 1), AVX2), (2, 5, 18, 9, 14, (2, 1), (2, 3), AVX2)]
    check_shapes(convolution, choices, examples, ["WinogradInput", "Convolution", "WinogradOutput"], unit)
