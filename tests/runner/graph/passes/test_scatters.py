import pytest
import torch

import runner


def shifted(x, i):
    y = x.clone()
    y[1:3] = x[:2]
    return y


def twice(x, i):
    y = x + 1
    return y.index_put((i,), y[:2]).index_put((i + 2,), y[3:])


@pytest.mark.parametrize(
    "model", [shifted, twice, lambda x, i: (x * 1).scatter(0, i[None], 3.0), lambda x, i: x.index_put((i,), x[:2])]
)
def test_a_scatter_overwrites_neither_the_callers_input_nor_its_own_source(model):
    x, i = torch.randn(5, 3), torch.tensor([1, 2])
    given = x.clone()
    assert torch.equal(runner.compile(model, (x, i), verify=False)(given, i), model(x, i))
    assert torch.equal(given, x)
