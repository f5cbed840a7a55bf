import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import runner
from tests import sums
from tests.runner.frontend.onnx.graphs import saved
from tests.support import rewritten, thorough, together


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("recipe", ["fused", *thorough("iree-tiled", "iree")])
def test_long_sums_are_accurate(recipe, is_dynamic):
    sums.check(200_000, recipe, is_dynamic=is_dynamic)


def test_a_scanned_page_and_a_long_running_sum():
    page = sums.plain(1, 3, 1024, 1024)
    model, inputs = together({
        "mean": (torch.mean, page),
        "pool": (nn.AdaptiveAvgPool2d(1), page),
        "norm": (nn.InstanceNorm2d(3), page),
        "scan": (lambda x: x.cumsum(0), torch.full((10**6,), 0.7)),
    })  # fmt: skip
    compiled = runner.compile(model, tuple(map(torch.rand_like, inputs)))
    assert max(sums.errors(compiled, model, inputs).values()) < 1e-6


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 5e-7), (torch.float64, 1e-14)])
def test_a_dynamic_mean_of_forty_million_terms(dtype, error):
    compiled = runner.compile(torch.mean, torch.rand(64, 4, dtype=dtype), dynamic_shapes=[["n"]])
    x = sums.plain(10**7, 4).to(dtype)
    torch.testing.assert_close(compiled(x), x.mean(dtype=torch.float64).to(dtype), rtol=error, atol=0)


def test_the_sums_of_an_onnx_file():
    path = saved(
        """g (float[1, 2, N] x) => (float[] mean, float[] length, float[] norm, float[] scan, float[] pool) {
            mean = GlobalAveragePool(x)
            length = ReduceL2(x)
            norm = InstanceNormalization(x, ones, ones)
            scan = CumSum(x, last)
            pool = AveragePool <kernel_shape = [5000], strides = [2500]> (x)
        }""".replace("float[]", "float[?, ?, ?]"),
        ones=np.ones(2, np.float32),
        last=np.array(2),
    )
    x = sums.plain(2 * 10**5).view(1, 2, -1)
    exact = x.double()
    expected = [
        exact.mean(2, True),
        exact.norm(),
        F.instance_norm(exact) + 1,
        exact.cumsum(2),
        F.avg_pool1d(exact, 5000, 2500),
    ]
    for actual, wanted in zip(runner.compile(path, (x,), verify=False)(x), expected, strict=True):
        assert (actual - wanted).abs().max() < 2e-6 * wanted.abs().max()


def test_short_sums_and_sums_of_integers_are_left_whole():
    result = rewritten(lambda x, i: (x.mean(1), x.softmax(1), i.sum()), torch.randn(99, 64), torch.arange(999))
    assert result.others == ["mean", "_softmax", "sum"]
