import pytest
import torch

from tests.support import Lambda, build, rewritten


@pytest.mark.parametrize("target", [None, "x86-64"])
def test_sines_and_cosines_join_an_epilogue_and_are_accurate_for_any_angle(target):
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(layer.weight)
    model = Lambda(lambda m, x, y: (m.layer(x).sin(), m.layer(y).cos()), layer=layer)
    near_zeros = torch.arange(1, 200) * (torch.pi / 2)
    angles = torch.cat([torch.logspace(-30, 38, 300), near_zeros, torch.tensor([0, torch.inf, torch.nan])])
    x = torch.cat([angles, -angles])[:, None]
    assert not rewritten(model, x, x).others
    for actual, exact in zip(
        build(model, (x, x), target=target)(x, x), (x.double().sin(), x.double().cos()), strict=True
    ):
        torch.testing.assert_close(actual.double(), exact, rtol=5e-7, atol=1e-14, equal_nan=True)
