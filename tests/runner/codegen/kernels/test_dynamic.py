"""Builds each kernel once and calls it at many sizes: every remainder of a tile, and several blocks and tasks."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import runner
from runner.core.targets.cpu import LEVELS, CpuTarget
from tests.support import Lambda, assert_close, rewritten, thorough

each_unit = pytest.mark.parametrize("level", ["x86-64-v3", *thorough("x86-64-v4", "aarch64")])


def check(model, inputs_at, sizes, dynamic_shapes, kernels, level):
    example = inputs_at(*sizes[0])
    result = rewritten(model, *example, dynamic_shapes=dynamic_shapes)
    assert [name for name in result.kernels if name != "Elementwise"] == kernels
    with mock.patch.object(CpuTarget, "vector_unit", LEVELS[level].vector_unit):
        compiled = runner.compile(model, example, dynamic_shapes=dynamic_shapes, verify=False, threads=2)
    assert compiled.recipe.name == "fused"
    for inputs in (inputs_at(*size) for size in sizes):
        assert_close(compiled(*inputs), model(*inputs))
    return result


@each_unit
def test_linear_and_layer_norm(level):
    model = Lambda(
        lambda m, x: m.norm(m.down(F.gelu(m.up(x))) + x),
        up=nn.Linear(37, 1600), down=nn.Linear(1600, 37), norm=nn.LayerNorm(37),
    )  # fmt: skip
    sizes = [(2, 3), *((1, length) for length in range(1, 27)), (7, 101)]
    check(model, lambda b, s: (torch.randn(b, s, 37),), sizes, [["b", "s"]], ["Linear", "Linear", "LayerNorm"], level)


@each_unit
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention(is_causal, level):
    def attend(q, k, mask):
        if is_causal:
            mask = mask & (torch.arange(k.shape[1]) <= torch.arange(q.shape[1])[:, None])
        q, k = q.transpose(1, 2), k.transpose(1, 2)
        return F.scaled_dot_product_attention(q, k, k[..., 2:], mask, enable_gqa=True)

    def inputs_at(batch, queries, keys):
        mask = torch.rand(batch, 1, queries, keys) > 0.2
        return torch.randn(batch, queries, 4, 9), torch.randn(batch, keys, 2, 9), mask

    sizes = [(2, 3, 5), (1, 1, 1), (1, 1, 500), (3, 33, 241), (1, 300, 300), *((1, n, 40 - n) for n in range(2, 40, 3))]
    shapes = [["b", "q"], ["b", "k"], ["b", None, "q", "k"]]
    assert check(attend, inputs_at, sizes, shapes, ["Attention"], level).fused[0].causal == is_causal


def test_a_sliding_window_is_not_taken_for_a_causal_mask():
    def attend(x):
        distance = torch.arange(x.shape[2])[:, None] - torch.arange(x.shape[2])
        return F.scaled_dot_product_attention(x, x, x, (distance >= 0) & (distance < 50))

    sizes, shapes = [(5,), (90,)], [{2: "s"}]
    check(attend, lambda s: (torch.randn(1, 2, s, 8),), sizes, shapes, ["Attention"], "x86-64-v3")


@each_unit
def test_windows_over_images_of_any_size(level):
    model = nn.Sequential(nn.Conv2d(3, 20, 3, 2, 1), nn.MaxPool2d(3, 1, 1), nn.Conv2d(20, 20, 3, 1, 1, groups=20))
    sizes = [(2, 9, 12), (1, 5, 5), (3, 31, 8), (2, 64, 70)]
    kernels, shapes = ["Convolution", "MaxPool", "Depthwise"], [["b", None, "h", "w"]]
    check(model, lambda b, h, w: (torch.randn(b, 3, h, w),), sizes, shapes, kernels, level)


def test_winograd_over_any_batch():
    kernels = ["WinogradInput", "Convolution", "WinogradOutput"]
    model, sizes = nn.Conv2d(64, 64, 3, padding=1), [(2,), (1,), (5,)]
    check(model, lambda b: (torch.randn(b, 64, 27, 28),), sizes, [["b"]], kernels, "x86-64-v3")
