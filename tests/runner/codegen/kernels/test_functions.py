import pytest
import torch
from torch import nn
from torch.nn import functional as F

import runner
from runner.codegen.kernels.functions import VECTOR_FUNCTIONS
from runner.graph.ops.epilogue import TORCH_FUNCTIONS
from tests.support import Lambda, rewritten

FUNCTIONS = [torch.erf, torch.tanh, torch.sigmoid, F.gelu, nn.GELU("tanh"), F.relu, F.relu6, F.leaky_relu]


def test_the_cpu_has_every_epilogue_function():
    assert VECTOR_FUNCTIONS.keys() == TORCH_FUNCTIONS.keys()


@pytest.mark.parametrize("target", [None, "x86-64"])
def test_functions_are_accurate_over_the_whole_line(target):
    if target and runner.core.targets.cpu.HOST_ARCHITECTURE != "x86_64":
        pytest.skip("needs an x86-64 host")
    magnitudes = torch.cat([torch.logspace(-30, 30, 2000), torch.linspace(0, 20, 20000)])
    x = torch.cat([magnitudes, -magnitudes, torch.tensor([torch.nan])]).unsqueeze(1)
    model = Lambda(
        lambda m, x: [function(F.linear(x, weight)) for function, weight in zip(FUNCTIONS, m.ones, strict=True)],
        ones=torch.ones(len(FUNCTIONS), 1, 1),
    )
    assert rewritten(model, x).others == []
    for function, actual in zip(FUNCTIONS, runner.compile(model, (x,), verify=False, target=target)(x), strict=True):
        # A GELU's left tail is the difference of two nearly equal numbers, in PyTorch too.
        atol = 1e-6 if "gelu" in str(function).lower() else 1e-30
        torch.testing.assert_close(actual.double(), function(x.double()), rtol=2e-6, atol=atol, equal_nan=True)
