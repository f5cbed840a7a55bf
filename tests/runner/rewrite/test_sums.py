import pytest
import torch
from torch import nn

import runner
from tests import sums
from tests.support import rewritten, thorough


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("recipe", ["fused", *thorough("iree-tiled", "iree")])
def test_long_sums_are_accurate(recipe, is_dynamic):
    sums.check(200_000, recipe, is_dynamic=is_dynamic)


def test_a_scanned_page_and_a_long_running_sum():
    page = sums.plain(1, 3, 1024, 1024)
    model, inputs = sums.together({
        "mean": (torch.mean, page),
        "pool": (nn.AdaptiveAvgPool2d(1), page),
        "norm": (nn.InstanceNorm2d(3), page),
        "scan": (lambda x: x.cumsum(0), torch.full((10**6,), 0.7)),
    })  # fmt: skip
    compiled = runner.compile(model, tuple(map(torch.rand_like, inputs)))
    assert max(sums.errors(compiled, model, inputs).values()) < 1e-6


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 2e-7), (torch.float64, 1e-14)])
def test_a_dynamic_mean_of_forty_million_terms(dtype, error):
    compiled = runner.compile(torch.mean, torch.rand(64, 4, dtype=dtype), dynamic_shapes=[["n"]])
    x = sums.plain(10**7, 4).to(dtype)
    torch.testing.assert_close(compiled(x), x.mean(dtype=torch.float64).to(dtype), rtol=error, atol=0)


def test_short_sums_and_sums_of_integers_are_left_whole():
    result = rewritten(lambda x, i: (x.mean(1), x.softmax(1), i.sum()), torch.randn(99, 64), torch.arange(999))
    assert result.others == ["mean", "_softmax", "sum"]
