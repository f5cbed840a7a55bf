import torch

import runner


def test_the_logarithm_of_a_denormal_probability_is_finite_as_in_pytorch():
    def function(x):
        return x.softmax(-1).log(), x.softmax(-1).log2(), x.exp().log(), x.sigmoid().log10()

    x = torch.tensor([[0, -88, -95], [0, -102, -200], [-103.5, 0, 0], [100, 3, -torch.inf], [1, 2, torch.nan]])
    compiled = runner.compile(function, (torch.randn(5, 3),))
    torch.testing.assert_close(compiled(x), function(x), rtol=1e-5, atol=1e-6, equal_nan=True)
