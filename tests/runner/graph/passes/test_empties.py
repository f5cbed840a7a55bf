import torch
from torch.nn import functional

from tests.runner.graph.passes.test_corrections import assert_agrees


def test_ops_on_tensors_with_no_elements():
    def function(x, none, index):
        return {
            "empty results": (none.softmax(1), none.copysign(x[:, :1]), torch.cdist(none.T, x.T)),
            "from nothing": (none.sum(1), none.prod(1), none.mean(), none.var(), functional.pad(none, (1, 1), value=2)),
            "sums of nothing": (torch.addmm(x, none, none.T, beta=0.5), functional.linear(none, none, x[0])),
            "writes of nothing": (x.index_add(1, index, none), x.slice_scatter(none, 1, 2, 2)),
        }

    rest = torch.ones(3, 0), torch.ones(0, dtype=torch.int64)
    assert_agrees(function, (torch.randn(3, 3), *rest), (torch.randn(3, 3), *rest))
