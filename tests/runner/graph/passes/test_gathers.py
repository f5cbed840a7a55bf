import torch
from torch.nn import functional

from tests.runner.graph.passes.test_corrections import assert_agrees


def test_gathers_from_slices_with_a_step():
    def function(x, index):
        pooled = functional.avg_pool2d(x[:, :, 1:, ::2].transpose(2, 3), 2, 1, count_include_pad=False)
        return pooled, (x[..., 1::3] * 2)[..., index], x[..., -7::2].flip(-1), x[:, ::2].index_select(3, index)

    index = torch.tensor([2, 0, 1, 1])
    assert_agrees(function, (torch.randn(2, 4, 4, 10), index), (torch.randn(2, 4, 4, 10), index))
