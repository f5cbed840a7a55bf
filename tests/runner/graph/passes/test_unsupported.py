import pytest
import torch
from torch import nn

import runner
from tests.support import Lambda


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: torch.igamma(x, x), "cannot compile aten.igamma.default in 1"),
        (torch.special.bessel_y0, "cannot compile aten.special_bessel_y0.default in 1"),
        (torch.combinations, "cannot trace .* in torch.combinations"),
    ],
)
def test_an_op_is_refused_by_name_before_any_compile(function, name, compiles):
    with pytest.raises(runner.errors.ModelError, match=name):
        runner.compile(nn.Sequential(nn.ReLU(), Lambda(lambda m, x: function(x))).eval(), (torch.rand(3),))
    assert not compiles


def test_any_op_may_be_applied_to_weights():
    model, x = Lambda(lambda m, x: x * torch.igamma(m.w, m.w), w=torch.rand(3)), torch.rand(3)
    torch.testing.assert_close(runner.compile(model, (x,))(x), model(x))
